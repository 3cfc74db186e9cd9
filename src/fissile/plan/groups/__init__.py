"""Chooses which nodes stream together, and each group's kernels, bands, strips and threads."""
