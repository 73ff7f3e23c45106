"""Refit, Hugging Face names and layers for Tunix."""

from jaxrefit.integrations.tunix.engine import publishing_cluster, rollout_engine
from jaxrefit.integrations.tunix.layers import expose_routes, peft_names, register_layers
from jaxrefit.integrations.tunix.names import to_hf

__all__ = [
    "expose_routes",
    "peft_names",
    "publishing_cluster",
    "register_layers",
    "rollout_engine",
    "to_hf",
]
