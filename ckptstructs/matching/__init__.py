"""From two graphs to a plan for a load, or to what does not fit."""
