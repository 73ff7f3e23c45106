"""`jaxrefit check-device`."""

import argparse

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrefit.cli import device_trials, reports
from jaxrefit.cli.reports import Outcome, counted
from jaxrefit.core import dtypes
from jaxrefit.core.errors import InputError

_NARROW = [name for name, dtype in dtypes.DTYPES.items() if dtype.itemsize <= 2]
_CHECKED = [name for name in _NARROW if dtypes.itemsize_bits(dtypes.DTYPES[name]) >= 8]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Sends every bit pattern of the 8- and 16-bit dtypes through publish and pull on this "
        "host's devices, and then wide, stacked and float32 leaves. Exits with 0 if all of them "
        "come back, 1 if not, and 2 on a wrong call."
    )
    parser.add_argument(
        "--dtype",
        metavar="NAME",
        action="append",
        choices=_NARROW,
        help="check only this dtype, which may also be of 2 or 4 bits; may be repeated",
    )
    reports.set_command(parser, _check_device)


def _check_device(arguments: argparse.Namespace) -> Outcome:
    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        raise InputError(f"JAX could not start its devices: {error}") from None
    mesh = Mesh(np.array(devices), ("devices",))
    names = arguments.dtype or _CHECKED
    faults = {}
    rows = []
    for name in names:
        dtype = dtypes.DTYPES[name]
        faults[name] = device_trials.first_fault(
            device_trials.every_pattern(dtype, mesh.size), mesh
        )
        rows.append((name, f"{device_trials.patterns(dtype).size:,}"))
    for name, trial in device_trials.real_shapes(mesh.size):
        faults[name] = device_trials.first_fault(trial, mesh)
        rows.append((name, "random"))
    failed = [name for name, fault in faults.items() if fault]

    hardware = f"{len(devices)} x {devices[0].device_kind} (jax {jax.__version__})"
    summary = (
        f"Every bit pattern of {counted(len(names), 'dtype')} came back on {hardware}, and so did "
        "every other leaf."
    )
    if failed:
        summary = f"Do not refit weights of {', '.join(failed)} on {hardware}."
    results = [(*row, "FAILED" if faults[row[0]] else "exact") for row in rows]
    paragraphs = [
        str(reports.Rows(results, ("trial", "patterns", "result"))),
        "\n".join(f"{name}: {faults[name]}" for name in failed),
        summary,
    ]
    fields = {"hardware": hardware, "exact": not failed, "faults": faults}
    return Outcome(fields, paragraphs, reports.DAMAGED if failed else reports.SOUND)
