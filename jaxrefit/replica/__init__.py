"""Keeping a copy of some weights at a version of a store. Nothing here imports JAX."""
