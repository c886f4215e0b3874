"""Shape-only tensors and their autograd. Nothing here knows of a feature."""
