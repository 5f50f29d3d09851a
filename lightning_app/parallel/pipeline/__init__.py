"""Where a model is cut into stages, and how tensors pass between them."""
