"""The commands. Their modules import NumPy and the compiler late, so that `--help` is quick."""
