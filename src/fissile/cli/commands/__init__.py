"""One module for each command. They import NumPy and the compiler late, so `--help` is quick."""
