"""Ties a run to Keras's `fit`."""
