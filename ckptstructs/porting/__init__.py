"""`port_weights`: finds a layout by running both models."""
