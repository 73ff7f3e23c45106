"""Exact, sparse weight sync for RL post-training in JAX and Flax NNX."""

import importlib
import typing

if typing.TYPE_CHECKING:
    from jaxrefit import checkpoint, delta, export, multimodal, routing
    from jaxrefit.arrays.digest import digest
    from jaxrefit.checkpoint import Checkpointer, load_checkpoint, save_checkpoint
    from jaxrefit.core.errors import (
        CorruptError,
        InputError,
        MismatchError,
        PartialWriteError,
        PeerError,
        RefitError,
        StoreError,
        SupersededError,
    )
    from jaxrefit.delta.codec import apply_delta, encode_delta
    from jaxrefit.export.fake_quantization import fake_quantize_layers
    from jaxrefit.infra import (
        LayerCost,
        LayerCosts,
        ModuleCaches,
        OverWriteWithGradient,
        PartitionAxis,
        QuantizationMethod,
        RematComparison,
        RematPolicy,
        StorageReport,
        TraceResult,
        add_start_docstrings,
        apply_fp8_dot_general,
        apply_lora_to_layers,
        apply_quantized_dot_general,
        apply_sparsity_to_params,
        auto_remat,
        canonicalize_dtype,
        compare_remat_policies,
        control_mlp_sharding,
        densify_layers,
        dequantize_linear_layers,
        extract_static_parameters,
        fold_lora,
        get_dot_general_by_bits,
        get_gradient_checkpoint_policy,
        is_flatten,
        layer_costs,
        load_peft_adapter,
        merge_lora_params,
        overwrite_with_gradient,
        quantize_linear_layers,
        register_layer,
        remat_layers,
        save_peft_adapter,
        sparsify_layers,
        split_lora_params,
        storage_report,
        trace,
    )
    from jaxrefit.replica.host_subscriber import HostSubscriber
    from jaxrefit.replica.report import PullReport
    from jaxrefit.sync.copying import copy_weights
    from jaxrefit.sync.footprint import MemoryEstimate, estimate_memory
    from jaxrefit.sync.publisher import Publisher
    from jaxrefit.sync.report import PublishReport
    from jaxrefit.sync.subscriber import Subscriber

__version__ = "0.2.0"

__all__ = [
    "Checkpointer",
    "CorruptError",
    "HostSubscriber",
    "InputError",
    "LayerCost",
    "LayerCosts",
    "MemoryEstimate",
    "MismatchError",
    "ModuleCaches",
    "OverWriteWithGradient",
    "PartialWriteError",
    "PartitionAxis",
    "PeerError",
    "PublishReport",
    "Publisher",
    "PullReport",
    "QuantizationMethod",
    "RefitError",
    "RematComparison",
    "RematPolicy",
    "StorageReport",
    "StoreError",
    "Subscriber",
    "SupersededError",
    "TraceResult",
    "add_start_docstrings",
    "apply_delta",
    "apply_fp8_dot_general",
    "apply_lora_to_layers",
    "apply_quantized_dot_general",
    "apply_sparsity_to_params",
    "auto_remat",
    "canonicalize_dtype",
    "checkpoint",
    "compare_remat_policies",
    "control_mlp_sharding",
    "copy_weights",
    "delta",
    "densify_layers",
    "dequantize_linear_layers",
    "digest",
    "encode_delta",
    "estimate_memory",
    "export",
    "extract_static_parameters",
    "fake_quantize_layers",
    "fold_lora",
    "get_dot_general_by_bits",
    "get_gradient_checkpoint_policy",
    "is_flatten",
    "layer_costs",
    "load_checkpoint",
    "load_peft_adapter",
    "merge_lora_params",
    "multimodal",
    "overwrite_with_gradient",
    "quantize_linear_layers",
    "register_layer",
    "remat_layers",
    "routing",
    "save_checkpoint",
    "save_peft_adapter",
    "sparsify_layers",
    "split_lora_params",
    "storage_report",
    "trace",
]

_PACKAGES = ("checkpoint", "delta", "export", "multimodal", "routing")
_MODULES = {  # Every other name is from `infra`.
    **{name: "core.errors" for name in __all__ if name.endswith("Error")},
    "Checkpointer": "checkpoint",
    "PublishReport": "sync.report",
    "PullReport": "replica.report",
    "Publisher": "sync.publisher",
    "HostSubscriber": "replica.host_subscriber",
    "Subscriber": "sync.subscriber",
    "apply_delta": "delta.codec",
    "copy_weights": "sync.copying",
    "digest": "arrays.digest",
    "encode_delta": "delta.codec",
    "fake_quantize_layers": "export.fake_quantization",
    "estimate_memory": "sync.footprint",
    "MemoryEstimate": "sync.footprint",
    "load_checkpoint": "checkpoint",
    "save_checkpoint": "checkpoint",
}

# Each name is imported at its first use. A server then loads only what it needs, and the command
# line can answer Ctrl-C before JAX is in. Type checkers would accept any name if they saw this.
if not typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_MODULES.get(name, 'infra')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
