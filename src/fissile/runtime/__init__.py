"""Loads a program into this process, and runs it."""
