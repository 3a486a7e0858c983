"""Norms, softmax and cross-entropy."""
