"""Choices made by timing several plans: kernels for `tune=True`, and splits for `split="auto"`."""
