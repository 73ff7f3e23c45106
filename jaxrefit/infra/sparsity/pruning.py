"""Which weights a sparse form keeps."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxrefit.core.errors import InputError, check_count, is_finite, shown


@dataclass(frozen=True)
class Pruning:
    """A share of the smallest weights to drop, or all but ``n`` of each ``m``, or only zeros."""

    sparsity: float | None
    n_m: tuple[int, int] | None

    @staticmethod
    def checked(sparsity: Any, n_m: Any) -> "Pruning":
        if sparsity is not None and n_m is not None:
            raise InputError("Expected either sparsity or n_m, found both. Pass one of them.")
        if sparsity is not None and not (is_finite(sparsity) and 0 < float(sparsity) < 1):
            raise InputError(
                f"sparsity: expected a share above 0 and below 1, such as 0.9, "
                f"found {shown(sparsity)}."
            )
        if n_m is not None:
            if not isinstance(n_m, tuple | list) or len(n_m) != 2:
                raise InputError(f"n_m: expected two integers, such as (2, 4), found {n_m!r}.")
            n = check_count("n_m[0]", n_m[0], 1)
            n_m = n, check_count("n_m[1]", n_m[1], n + 1)
        return Pruning(None if sparsity is None else float(sparsity), n_m)

    @property
    def lossless(self) -> bool:
        return self.sparsity is None and self.n_m is None

    def groups(self, size: int) -> tuple[int, int]:
        """How ``size`` weights are pruned: how many are kept of each group, and a group's size."""
        if self.n_m is not None:
            return min(self.n_m[0], size), min(self.n_m[1], size)
        assert self.sparsity is not None
        return max(size - round(size * self.sparsity), 1), size


def magnitude(x: Any) -> Any:
    """Integers in the order of ``abs(x)``, with NaN on top. XLA would take a subnormal for 0."""
    bits = jax.dtypes.itemsize_bits(x.dtype)
    words = x.view(f"uint{bits}")
    return words & words.dtype.type((1 << bits - 1) - 1)
