"""Runs one model over an array that is too large for one machine, a tile at a time.

The model is traced once, at the size of the whole array, so padding, pooling grids and sampling
positions are the whole image's. A tile runs that graph restricted to a region of its outputs.
"""
