"""One module for each family of ops. Each registers its own kernels."""
