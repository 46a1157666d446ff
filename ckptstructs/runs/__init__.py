"""A run's folder of numbered steps: saving, choosing and pruning them."""
