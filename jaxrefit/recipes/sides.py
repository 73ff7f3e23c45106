"""Starts JAX on a process's own devices, and builds the trainer or the rollout on them."""

from typing import Any

import jax
from jax.sharding import AxisType, Mesh

import jaxrefit as jr

from .config import Process, RunConfig
from .rollout import Rollout
from .trainer import Trainer


def build(role: str, config: dict[str, Any], store: str) -> Trainer | Rollout:
    settings = RunConfig.model_validate(config)
    mesh = _make_mesh(role, getattr(settings, role))
    return (Trainer if role == "trainer" else Rollout)(settings, mesh, store)


def _make_mesh(role: str, process: Process) -> Mesh:
    count, platform = process.device_count, process.platform
    jax.config.update("jax_platforms", "cpu" if platform == "cpu" else f"{platform},cpu")
    if platform == "cpu":
        jax.config.update("jax_num_cpu_devices", count)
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
