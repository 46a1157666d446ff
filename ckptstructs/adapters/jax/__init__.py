"""The adapter for JAX. Its modules import JAX, and this does not."""
