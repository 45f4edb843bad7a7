"""Data sets, pairs and padded batches, all in NumPy."""
