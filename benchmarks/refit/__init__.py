"""Bytes, time and memory of a refit, beside other methods. docs/benchmarks.md has the method."""
