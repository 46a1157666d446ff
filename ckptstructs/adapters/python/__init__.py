"""State outside Keras: plain values, arrays, and objects that can tell their state."""
