"""The loops that operators are written on. Each has a CPU and a GPU schedule."""
