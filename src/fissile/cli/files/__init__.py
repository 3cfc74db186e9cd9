"""The files of a command line: the model, its inputs and its outputs."""
