"""One training loop for every model. A task supplies the batches, the loss and the metrics."""
