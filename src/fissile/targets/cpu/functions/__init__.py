"""Elementwise expressions as vector instructions."""
