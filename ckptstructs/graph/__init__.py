"""The object graph: plain data, which describes a live model and a file alike."""
