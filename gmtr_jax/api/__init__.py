"""The calls that users make from Python."""
