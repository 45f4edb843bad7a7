"""One module or folder for each family of models, and their registry."""
