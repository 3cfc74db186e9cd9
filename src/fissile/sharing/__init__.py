"""`split="auto"`: times the devices, and finds the splits that make a model quickest on them."""
