"""Matrix products, and what the operators built on them share."""
