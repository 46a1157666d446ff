"""Adapters for Keras and TensorFlow: the one place that uses their private names."""
