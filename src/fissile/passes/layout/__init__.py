"""The order in which each tensor lies in memory. `assign` is the pass; `orders` chooses."""
