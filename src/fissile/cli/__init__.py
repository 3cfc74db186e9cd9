"""The `fissile` program. `main.py` lists the commands."""
