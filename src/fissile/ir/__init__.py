"""The typed graph, and the vocabulary in which ops describe themselves."""
