"""Winograd's minimal filtering for kernels of size 3: a tile of `m` outputs takes `m + 2` products, not `3 m`.

Tiles of the source and the filters are transformed into *spectra*. For each *point* of a spectrum, the sum over the
channels is a matrix product, and the results are transformed back. This is done along the last two axes; taps along
any others count as more channels.
"""
