"""Files: photos, points, weights, exports and their migration, tables and plots."""
