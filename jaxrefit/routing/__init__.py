"""Replay of a rollout's expert choices in the trainer, and a trace that proves it."""

from jaxrefit.routing.layers import Recording, TopK, record_routes, replay_routes
from jaxrefit.routing.rows import route_dtype, validate_routes
from jaxrefit.routing.top_k import replay_top_k

__all__ = [
    "Recording",
    "TopK",
    "record_routes",
    "replay_routes",
    "replay_top_k",
    "route_dtype",
    "validate_routes",
]
