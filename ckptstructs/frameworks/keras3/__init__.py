"""The adapter for Keras 3, on any backend."""
