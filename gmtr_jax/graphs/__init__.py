"""Quadratic assignment without images: problems, a learned first guess, and the search."""
