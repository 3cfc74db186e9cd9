"""One rule for each op, grouped by family. Every module here is imported by the registry."""
