"""Quantised ops, each with its format's own rounding.

Most are `Map`s, with a constructor for readers and a `match_` function for writers. A matcher
expects the node as its constructor made it, before fusion.
"""
