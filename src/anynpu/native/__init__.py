"""The C++ core, its public headers and its build."""
