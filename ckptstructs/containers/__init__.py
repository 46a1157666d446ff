"""The containers as Python sees them. Importing them registers them with Keras."""

from ckptstructs.containers import list, mapping, unique_names

__all__ = ["list", "mapping", "unique_names"]
