"""What the integer kernels share: dot products, requantisation and tables."""
