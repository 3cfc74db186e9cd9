"""From a graph to a `Program`, in three stages that `planner.py` runs in order.

`timeline` orders the nodes and gives each a buffer and a device. `groups` chooses which stream
together, and how. `emit` writes the choice down in the form that runs.
"""
