"""FlashAttention-2. The passes are written once, on the `TileOps` of a CPU, of a GPU or of its tensor cores."""
