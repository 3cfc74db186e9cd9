"""fissile: an inference compiler that cuts networks to fit, and generates their kernels."""
