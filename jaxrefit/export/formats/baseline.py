"""The bytes that a server holds: its checkpoint's, with every version since applied."""

import json

import numpy as np
import xxhash

from jaxrefit.core import hf_directory
from jaxrefit.core.errors import MismatchError
from jaxrefit.core.progress import progress
from jaxrefit.export.formats.model import Model, fingerprint


class Baseline:
    """A copy in host memory.

    Attributes:
        elements: Each tensor as a 1-D array of integers of its elements' size, to write to.
    """

    def __init__(self, model: Model) -> None:
        self.tensors = model.tensors
        with hf_directory.Reader(model.directory) as reader:
            if reader.tensors != model.tensors:
                raise MismatchError(f"{model.directory} holds other tensors than it did before.")
            names = progress(self.tensors, "reading the checkpoint")
            self.elements = {name: elements(reader.read(name)) for name in names}

    def fingerprints(self) -> dict[str, str]:
        return {name: fingerprint(array) for name, array in self.elements.items()}

    def digest(self, fingerprints: dict[str, str]) -> str:
        rows = [
            [name, info.shape, info.dtype.name, fingerprints[name]]
            for name, info in sorted(self.tensors.items())
        ]
        return xxhash.xxh3_128_hexdigest(json.dumps(rows, separators=(",", ":")).encode())


def elements(array: np.ndarray) -> np.ndarray:
    """One unsigned integer for each element, in row-major order, so that bits are compared."""
    return np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
