"""The formats of other writers, which we read: one module for each."""
