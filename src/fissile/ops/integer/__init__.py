"""Quantised ops, each with its format's own rounding."""
