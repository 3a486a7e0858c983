"""FlashAttention-2. The passes are written once, on the `TileOps` of a CPU, of a GPU or of its tensor cores.

The forward pass skips the blocks that a causal mask hides, and those that a mask or a bias of `-inf` hides from all of
a work-group's rows. A GPU looks for the latter only with up to 16 packed rows, and on tensor cores only at either end
of the keys. A block in which a product meets a NaN or an infinity is done again without its hidden pairs. Both passes
round a score alike, so their weights agree however large the scores are. Widths are compiled in, and lengths are not.
"""
