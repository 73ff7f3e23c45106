"""Pruning, sparse arrays and sparse layers."""
