"""From files to a graph and arrays, and back."""
