"""The layer on Keras 3, on any backend."""
