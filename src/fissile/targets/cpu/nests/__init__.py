"""Loop nests over operands with any strides: for maps, moves and reductions."""
