"""Sampling an image at the points of a grid, and the gradients of both."""
