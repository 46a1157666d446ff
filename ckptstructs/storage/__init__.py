"""Where a checkpoint's bytes are kept."""
