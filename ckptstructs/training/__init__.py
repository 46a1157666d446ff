"""Training runs that survive a crash."""
