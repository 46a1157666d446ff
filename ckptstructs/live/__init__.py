"""The walk over live objects, and the protocols that the adapters fill for it."""
