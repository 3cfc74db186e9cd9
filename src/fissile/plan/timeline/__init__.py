"""Lays a graph out in time: which tensors share memory, the order of nodes, and their devices."""
