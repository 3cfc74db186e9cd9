"""Writes a chosen plan down: its operands, what passes between devices, and the CPU's table."""
