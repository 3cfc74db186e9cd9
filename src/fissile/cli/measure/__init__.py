"""Timing of fissile and its peers, for `fissile bench` and the benchmarks."""
