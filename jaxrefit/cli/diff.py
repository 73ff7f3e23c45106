"""`jaxrefit diff`."""

import argparse
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from jaxrefit.cli import reports
from jaxrefit.cli.reports import Outcome
from jaxrefit.delta.codec import encode_delta
from jaxrefit.export.formats.model import integers_of
from jaxrefit.export.mapping import schema_of
from jaxrefit.files.access import resolve
from jaxrefit.files.safetensors_io import TensorInfo
from jaxrefit.hf import directory as hf_directory
from jaxrefit.store.layers import Changed, layer_rows
from jaxrefit.sync.narrowing import Narrowing

_BYTES_AT_ONCE = 2**29
_ADVICE = "Compare two states of one model. If only their float types differ, pass --dtype."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = f"Compares bits, and encodes the delta from A to B. {reports.EXITS}"
    parser.add_argument("old", metavar="A", help="a model's directory, with safetensors files")
    parser.add_argument("new", metavar="B", help="the same model, some steps later")
    parser.add_argument("--dtype", help="first narrow wider floats to this, such as bfloat16")
    parser.add_argument("--leaves", action="store_true", help="show each tensor, not each layer")
    reports.set_command(parser, _diff)


def _diff(arguments: argparse.Namespace) -> Outcome:
    narrow, counts, delta_bytes = Narrowing(arguments.dtype), [], 0
    with (
        hf_directory.Reader(resolve(arguments.old)) as old,
        hf_directory.Reader(resolve(arguments.new)) as new,
    ):
        sides = [_served(side, narrow) for side in (old, new)]
        first, second = (schema_of([([k], x) for k, x in side.items()]) for side in sides)
        first.match(second, str(old.directory), _ADVICE)
        tensors = sides[0]
        for names in _groups(tensors):
            before, after = (
                {name: side.view(name).astype(tensors[name].dtype) for name in names}
                for side in (old, new)
            )
            delta_bytes += len(encode_delta(before, after))
            for name in names:
                changed = int(
                    np.count_nonzero(integers_of(before[name]) != integers_of(after[name]))
                )
                counts.append(Changed((name,), changed, math.prod(tensors[name].shape)))
            del before, after
    layers = layer_rows(counts, by_leaf=arguments.leaves)
    changed, total = sum(x.changed for x in layers), sum(x.total for x in layers)
    dense_bytes = sum(info.nbytes for info in tensors.values())
    ratio = dense_bytes / max(delta_bytes, 1)
    fields = {
        "changed": changed,
        "total": total,
        "dense_bytes": dense_bytes,
        "delta_bytes": delta_bytes,
        "ratio": ratio,
        "layers": [dataclasses.asdict(row) for row in layers],
    }
    summary = (
        f"{changed:,} of {total:,} elements differ ({changed / max(total, 1):.3%}).\n"
        f"A delta takes {delta_bytes:,} bytes. The whole weights take {dense_bytes:,}, "
        f"which is {ratio:,.1f} times that."
    )
    wide = sum(info.nbytes for info in tensors.values() if info.dtype == np.float32)
    hint = "These weights are float32. If you serve bfloat16, pass --dtype bfloat16."
    table = reports.layer_table(layers, "tensor" if arguments.leaves else "layer")
    return Outcome(fields, [table, summary, hint if 2 * wide > dense_bytes else ""])


def _served(model: hf_directory.Reader, narrow: Narrowing) -> dict[str, TensorInfo]:
    paths = [(tuple(name.split(".")),) for name in model.tensors]
    dtypes = narrow.dtypes(paths, [info.dtype for info in model.tensors.values()])
    pairs = zip(model.tensors.items(), dtypes, strict=True)
    return {name: info._replace(dtype=dtype) for (name, info), dtype in pairs}


def _groups(tensors: dict[str, TensorInfo]) -> Iterator[list[str]]:
    """Names that fit in memory together. Tensors of one shape share programs and tiles."""
    names: list[str] = []
    size = 0
    for name in sorted(tensors, key=lambda name: str(tensors[name])):
        if names and size + tensors[name].nbytes > _BYTES_AT_ONCE:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensors[name].nbytes
    yield names
