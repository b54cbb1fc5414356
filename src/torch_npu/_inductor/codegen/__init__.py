"""The names of the code generator."""
