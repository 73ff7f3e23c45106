"""Rematerialization: computing activations again in the backward pass, instead of saving them."""

from jaxrefit.infra.remat.modules import auto_remat, remat_layers
from jaxrefit.infra.remat.policies import RematPolicy, get_gradient_checkpoint_policy
from jaxrefit.infra.remat.static import extract_static_parameters

__all__ = [
    "RematPolicy",
    "auto_remat",
    "extract_static_parameters",
    "get_gradient_checkpoint_policy",
    "remat_layers",
]
