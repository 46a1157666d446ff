"""The adapter for TensorFlow."""

# First, since importing it imports Keras, then the containers, and then these modules.
import tensorflow  # noqa: F401
