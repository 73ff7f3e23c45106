"""What is measured: some weights on some devices, and the changes that they go through."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from benchmarks.refit.peers import Snapshot, words

BF16 = np.dtype(ml_dtypes.bfloat16)
DENSITIES = (0.001, 0.01, 0.05, 0.3, 1.0)
_SMALL_LEAF = (32, 32)


@dataclass(frozen=True)
class Case:
    """One process's worth of measurements.

    Attributes:
        steps: Real changes, as a name and two files. Made-up ones start from the last file of all.
        densities: Made-up changes, as shares of the elements, that move small weights most.
        scattered: Made-up changes at positions that owe nothing to the weights.
        copies, rows: Multiply the number of leaves, and each one's first axis.
        leaves: This many small random leaves take the place of the files.
        masters: Whether the trainer holds float32.
        peers: Whether to measure the dense methods, and for the first change all the others.
        has_empty_cache: Whether the host's loops must be compiled, as on a new machine.
    """

    name: str
    steps: dict[str, tuple[Path, Path]] = field(default_factory=dict)
    densities: tuple[float, ...] = ()
    scattered: tuple[float, ...] = ()
    devices: int = 1
    copies: int = 1
    rows: int = 1
    leaves: int = 0
    masters: bool = False
    peers: bool = False
    has_empty_cache: bool = False

    def changes(self) -> Iterator[tuple[str, Snapshot, Snapshot]]:
        base = random_weights(self.leaves, _SMALL_LEAF)
        for name, files in self.steps.items():
            old, base = map(load, files)
            yield name, self._grown(old), self._grown(base)
        for density in self.densities:
            yield percent(density), self._grown(base), self._grown(trained(base, density))
        for density in self.scattered:
            name = f"{percent(density)}, scattered"
            yield name, self._grown(base), self._grown(scattered(base, density))

    def _grown(self, weights: Snapshot) -> Snapshot:
        rng = np.random.default_rng(3)

        def shuffled(x: np.ndarray, times: int) -> list[np.ndarray]:
            """Or each copy would change at the same positions, which zstd would notice."""
            return [x[rng.permutation(len(x))] for _ in range(times)]

        if self.rows > 1:
            weights = {k: np.concatenate(shuffled(x, self.rows)) for k, x in weights.items()}
        if self.copies > 1:
            copies = {k: enumerate(shuffled(x, self.copies)) for k, x in weights.items()}
            weights = {f"{n}.{k}": x for k, each in copies.items() for n, x in each}
        return weights


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def random_weights(leaves: int, shape: tuple[int, ...]) -> Snapshot:
    values = 0.02 * np.random.default_rng(0).standard_normal((leaves, *shape), np.float32)
    return {f"leaf{n}": x.astype(BF16) for n, x in enumerate(values)}


def trained(weights: Snapshot, density: float) -> Snapshot:
    """The weights after a random update of their masters, of the size that changes ``density``."""
    rng = np.random.default_rng(1)
    stride = max(sum(x.size for x in weights.values()) // 2**20, 1)
    sample = np.concatenate([x.reshape(-1)[::stride] for x in weights.values()])
    low, high = -12.0, 0.0
    for _ in range(16):
        middle = (low + high) / 2
        share = np.mean(words(_updated(sample, 10**middle, rng)) != words(sample))
        low, high = (middle, high) if share < min(density, 0.98) else (low, middle)
    result = {name: _updated(x, 10**high, rng) for name, x in weights.items()}
    if density == 1:  # No size of update changes every weight.
        for name, x in result.items():
            words(x)[words(x) == words(weights[name])] ^= 1
    return result


def scattered(weights: Snapshot, density: float) -> Snapshot:
    rng = np.random.default_rng(2)
    return {
        name: (words(x) ^ (rng.random(x.size, np.float32) < density)).view(BF16).reshape(x.shape)
        for name, x in weights.items()
    }


def _updated(x: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
    """A master lies anywhere among the floats that round to its weight."""
    magnitude = (words(x) & 0x7FFF).astype(np.int32) << 16
    magnitude = np.maximum(magnitude + rng.integers(1 - 2**15, 2**15, x.size, np.int32), 0)
    masters = np.copysign(magnitude.view(np.float32), x.reshape(-1).astype(np.float32))
    update = np.float32(rate) * rng.standard_normal(x.size, np.float32)
    return (masters + update).astype(BF16).reshape(x.shape)


def load(file: Path) -> Snapshot:
    weights = dict(sorted(load_file(file).items()))
    if odd := [name for name, x in weights.items() if x.dtype != BF16]:
        raise SystemExit(f"{file}: expected bfloat16 tensors, but {odd[0]} is not one.")
    return weights
