"""Register tiles, and what feeds them: for convolutions, matrix products and attention."""
