"""One line on the memory of this process's devices."""

from collections.abc import Mapping

import jax

_FIGURES = {"bytes_in_use": "in use", "peak_bytes_in_use": "peak", "bytes_limit": "limit"}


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
