"""The adapter for Keras, of either generation."""
