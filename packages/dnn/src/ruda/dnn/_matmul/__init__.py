"""Matrix products and their gradients."""
