"""Using a model: matching and transferring on photos, and the export format."""
