"""From objects to an object graph to files, and back."""
