"""TensorFlow's checkpoint format, the tensor bundle."""
