"""anynpu's benchmark. docs/benchmarks.md describes the method and how to add a row."""
