"""The containers as Python sees them."""
