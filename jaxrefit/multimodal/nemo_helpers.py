"""Two small helpers of NeMo RL's generation workers: names of dtypes, and a line on memory."""

import re
from collections.abc import Mapping

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxrefit.core.dtypes import parse_dtype
from jaxrefit.core.errors import InputError

_ALIASES = {  # Torch's, and the name of JAX's and NumPy's bool.
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "bool_": "bool",
}
_FIGURES = {"bytes_in_use": "in use", "peak_bytes_in_use": "peak", "bytes_limit": "limit"}


def resolve_dtype(val: DTypeLike) -> np.dtype:
    """The dtype for a dtype, a scalar type, or a name after ``torch.``, ``jnp.`` or ``np.``.

    Torch's aliases keep their meaning, where ``jnp.dtype("float")`` would be float64.

    >>> resolve_dtype("torch.bfloat16"), resolve_dtype("float"), resolve_dtype(np.int8)
    (dtype(bfloat16), dtype('float32'), dtype('int8'))
    """
    if isinstance(val, str) or (type(val).__module__, type(val).__name__) == ("torch", "dtype"):
        name = re.sub(r"^(torch|jnp|jax\.numpy|np|numpy)\.", "", str(val))
        dtype = parse_dtype(_ALIASES.get(name, name))
    elif val is float or val is int:
        dtype = parse_dtype(_ALIASES[val.__name__])
    else:
        dtype = parse_dtype(val) if isinstance(val, np.dtype | type) else None
    if dtype is None:
        raise InputError(
            "dtype: expected a numeric or bool dtype, or its name, such as 'bfloat16' or "
            f"'torch.float32', found {val!r:.100}."
        )
    return dtype


resolve_torch_dtype = resolve_dtype


def log_device_memory(tag: str) -> None:
    """Prints the process index, ``tag`` and each local device's memory in MiB, on one line."""
    devices = jax.local_devices()
    figures = [_figures(device.memory_stats() or {}) for device in devices]
    if any(figures):
        summary = "; ".join(
            f"{device.platform}:{device.id} {text or 'no figures'}"
            for device, text in zip(devices, figures, strict=True)
        )
    else:
        summary = f"no memory figures are available on {devices[0].platform}"
    label = " ".join(str(tag).splitlines())
    print(f"[process {jax.process_index()}] {label}: {summary}", flush=True)


def _figures(stats: Mapping[str, int]) -> str:
    known = [(label, stats[key]) for key, label in _FIGURES.items() if key in stats]
    return ", ".join(f"{label} {size / 2**20:.0f} MiB" for label, size in known)


log_gpu_memory = log_device_memory
