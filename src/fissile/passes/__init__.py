"""Graph to graph, one pass for each file."""
