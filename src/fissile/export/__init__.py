"""A program as files that need no Python: an object, its header, and for wasm an ES module."""
