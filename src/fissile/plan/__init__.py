"""From a graph to a `Program`: what is stored where, what streams together, and in what order."""
