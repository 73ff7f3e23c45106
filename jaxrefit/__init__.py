"""Exact, sparse weight sync for RL post-training in JAX and Flax NNX."""

from jaxrefit.core.errors import RefitError

__version__ = "0.1.0"

__all__ = ["RefitError"]
