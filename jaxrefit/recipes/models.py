"""Each side's mesh and model, and what turns the trainer's model into the rollout's.

Weights reach the rollout in one of two forms:

- Whole. The trainer's export folds any adapters and then quantizes. The rollout starts from shapes.
- Adapters alone. Each side builds the frozen base for itself, with the same values.
"""

import hashlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.typing import DTypeLike

import jaxrefit as jr

from .config import Process, RunConfig
from .decoder import Decoder, abstract_decoder, random_decoder
from .pretrained import load_decoder


def make_mesh(role: str, process: Process) -> Mesh:
    """Starts JAX on the devices of this process. Call it before anything else uses JAX."""
    count, platform = process.device_count, process.platform
    jax.config.update("jax_platforms", "cpu" if platform == "cpu" else f"{platform},cpu")
    if platform == "cpu":
        jax.config.update("jax_num_cpu_devices", count)
        if count > 1:
            # XLA starts a thread for each core or device. A collective blocks one thread on each
            # device, so with that few, two collectives that run at once can deadlock.
            os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, 4 * count)))
    try:
        devices = jax.devices(platform)
    except RuntimeError as error:
        raise jr.RefitError(
            f"{role}.platform: JAX cannot start {platform} ({error}). Install JAX for it, or "
            f"set the platform to cpu, which simulates the devices."
        ) from error
    if len(devices) < count:
        raise jr.RefitError(
            f"{role}.mesh: expected {count} {platform} devices, found {len(devices)}. "
            f"Shrink the mesh, or make more devices visible in {role}.env."
        )
    axis_type = AxisType.Explicit if process.axis_type == "explicit" else AxisType.Auto
    names, sizes = zip(*process.mesh.items(), strict=True)
    return jax.make_mesh(sizes, names, (axis_type,) * len(names), devices=devices[:count])


def trainer_base(config: RunConfig, mesh: Mesh) -> Decoder:
    """The float32 model that training starts from, before it gets adapters."""
    if not config.sends_adapters:
        model = _initial(config, mesh, jnp.float32)
        if config.quantize is not None and config.quantize.fake:
            return jr.fake_quantize_layers(model, **_quantization(config))
        return model
    # Rounded and quantized as the rollout's is, so that the adapters learn on the served base.
    return _quantized(_cast(_initial(config, mesh, config.refit.dtype), jnp.float32), config)


def rollout_model(config: RunConfig, mesh: Mesh) -> Decoder:
    dtype = jnp.dtype(config.refit.dtype)
    if not config.sends_adapters:
        # Shapes and shardings alone: every weight that this side holds comes from the store.
        return _quantized(abstract_decoder(config.model.architecture(), mesh, dtype), config)
    return with_adapters(_quantized(_initial(config, mesh, dtype), config), config, dtype)


def with_adapters(model: Decoder, config: RunConfig, dtype: DTypeLike = jnp.float32) -> Decoder:
    if (lora := config.lora) is None:
        return model
    return jr.apply_lora_to_layers(
        model,
        lora_rank=lora.rank,
        lora_alpha=lora.alpha,
        lora_pattern=lora.pattern,
        param_dtype=dtype,
        rngs=nnx.Rngs(config.seed),
        verbose=False,
    )


def export_of(config: RunConfig) -> Callable[[Any], Any] | None:
    """The publisher's `export`. Its `dtype` comes after this."""
    if config.sends_adapters:
        return jr.export.adapters()
    transforms = [] if config.lora is None else [jr.export.fold_lora()]
    if config.quantize is not None:
        transforms.append(jr.export.quantize(**_quantization(config)))
    return jr.export.chain(*transforms) if transforms else None


def as_served(model: Decoder, config: RunConfig) -> Decoder:
    """What the rollout ought to hold, but for the cast. It does not go through `export_of`."""
    if config.sends_adapters:
        return model
    return _quantized(model if config.lora is None else jr.fold_lora(model), config)


def fingerprint(model: nnx.Module, dtype: DTypeLike | None = None) -> str:
    """A SHA-256 of the path, dtype, shape and bytes of each variable.

    It shares no code with jaxrefit, so that it can audit it. NumPy first casts the parameters to
    `dtype`. Quantized codes and scales are not parameters.
    """
    sha = hashlib.sha256()
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        cast = dtype if isinstance(variable, nnx.Param) else None
        values = np.ascontiguousarray(variable[...], cast)
        sha.update(f"{path} {values.dtype} {values.shape}".encode())
        sha.update(values.view(np.uint8).data)
    return sha.hexdigest()


def _initial(config: RunConfig, mesh: Mesh, dtype: DTypeLike) -> Decoder:
    if config.model.random is None:
        return load_decoder(str(config.model.name), mesh, jnp.dtype(dtype))
    # Always drawn in float32: another dtype would draw other numbers.
    return _cast(random_decoder(config.model.architecture(), mesh, seed=config.seed), dtype)


def _cast(model: Decoder, dtype: DTypeLike) -> Decoder:
    return jax.tree.map(lambda leaf: leaf.astype(dtype), model)


def _quantized(model: Decoder, config: RunConfig) -> Decoder:
    if config.quantize is None:
        return model
    return jr.quantize_linear_layers(model, **_quantization(config), verbose=False)


def _quantization(config: RunConfig) -> dict[str, Any]:
    assert config.quantize is not None
    return {
        "method": config.quantize.method,
        "block_size": config.quantize.block_size,
        "quantization_pattern": config.quantize.pattern,
    }
