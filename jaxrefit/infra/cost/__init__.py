"""Flops, bytes and memory from abstract shapes: of a function, of each layer, of each policy."""

from jaxrefit.infra.cost.comparison import RematComparison, compare_remat_policies
from jaxrefit.infra.cost.per_layer import LayerCost, LayerCosts, layer_costs
from jaxrefit.infra.cost.tracing import TraceResult, trace

__all__ = [
    "LayerCost",
    "LayerCosts",
    "RematComparison",
    "TraceResult",
    "compare_remat_policies",
    "layer_costs",
    "trace",
]
