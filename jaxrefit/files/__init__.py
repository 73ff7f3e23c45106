"""Files on a disk or in a bucket. Nothing here imports JAX."""
