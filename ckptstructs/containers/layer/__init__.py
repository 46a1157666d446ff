"""What makes a container a Keras layer."""
