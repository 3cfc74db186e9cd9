"""What can run a node: the registry of kernels, and the targets that fill it."""
