"""Exact, sparse weight sync for RL post-training in JAX and Flax NNX."""

from jaxrefit import delta
from jaxrefit.core.digest import digest
from jaxrefit.core.errors import PartialWriteError, RefitError, SupersededError
from jaxrefit.delta.codec import apply_delta, encode_delta
from jaxrefit.sync.publisher import Publisher
from jaxrefit.sync.report import PublishReport
from jaxrefit.sync.subscriber import Subscriber

__version__ = "0.1.0"

__all__ = [
    "PartialWriteError",
    "PublishReport",
    "Publisher",
    "RefitError",
    "Subscriber",
    "SupersededError",
    "apply_delta",
    "delta",
    "digest",
    "encode_delta",
]
