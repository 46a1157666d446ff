"""Reads, converts and averages files of weights, with no model and no framework."""
