"""LoRA, quantization, sparsity, remat and cost analysis, for any NNX model."""

from jaxrefit.infra.caches import ModuleCaches
from jaxrefit.infra.cost import (
    LayerCost,
    LayerCosts,
    RematComparison,
    TraceResult,
    compare_remat_policies,
    layer_costs,
    trace,
)
from jaxrefit.infra.docstrings import add_start_docstrings
from jaxrefit.infra.dtypes import canonicalize_dtype
from jaxrefit.infra.kinds import register_layer
from jaxrefit.infra.lora.apply import apply_lora_to_layers, fold_lora
from jaxrefit.infra.lora.params import merge_lora_params, split_lora_params
from jaxrefit.infra.lora.peft import load_peft_adapter, save_peft_adapter
from jaxrefit.infra.partition import PartitionAxis, control_mlp_sharding
from jaxrefit.infra.quantization.blocks import QuantizationMethod
from jaxrefit.infra.quantization.dot import get_dot_general_by_bits
from jaxrefit.infra.quantization.install import apply_fp8_dot_general, apply_quantized_dot_general
from jaxrefit.infra.quantization.overwrite import OverWriteWithGradient, overwrite_with_gradient
from jaxrefit.infra.quantization.weights import dequantize_linear_layers, quantize_linear_layers
from jaxrefit.infra.remat import (
    RematPolicy,
    auto_remat,
    extract_static_parameters,
    get_gradient_checkpoint_policy,
    remat_layers,
)
from jaxrefit.infra.sparsity.arrays import apply_sparsity_to_params
from jaxrefit.infra.sparsity.weights import densify_layers, sparsify_layers
from jaxrefit.infra.storage import StorageReport, storage_report
from jaxrefit.infra.trees import is_flatten

__all__ = [
    "LayerCost",
    "LayerCosts",
    "ModuleCaches",
    "OverWriteWithGradient",
    "PartitionAxis",
    "QuantizationMethod",
    "RematComparison",
    "RematPolicy",
    "StorageReport",
    "TraceResult",
    "add_start_docstrings",
    "apply_fp8_dot_general",
    "apply_lora_to_layers",
    "apply_quantized_dot_general",
    "apply_sparsity_to_params",
    "auto_remat",
    "canonicalize_dtype",
    "compare_remat_policies",
    "control_mlp_sharding",
    "densify_layers",
    "dequantize_linear_layers",
    "extract_static_parameters",
    "fold_lora",
    "get_dot_general_by_bits",
    "get_gradient_checkpoint_policy",
    "is_flatten",
    "layer_costs",
    "load_peft_adapter",
    "merge_lora_params",
    "overwrite_with_gradient",
    "quantize_linear_layers",
    "register_layer",
    "remat_layers",
    "save_peft_adapter",
    "sparsify_layers",
    "split_lora_params",
    "storage_report",
    "trace",
]
