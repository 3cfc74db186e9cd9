"""The core ops, one file for each family, and the builder that puts them into graphs."""
