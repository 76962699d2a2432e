"""Gradients as data: weights, selectors, blocks, sparse rows and norms."""
