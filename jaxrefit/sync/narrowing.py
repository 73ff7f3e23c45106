"""A Publisher's ``dtype``: which leaves are served in a narrower floating type."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrefit.core.bits import DTYPES
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path
from jaxrefit.core.sharding import Layout, intern_layout

_FLOAT_BITS = {
    dtype: jax.dtypes.itemsize_bits(dtype)
    for dtype in DTYPES.values()
    if jnp.issubdtype(dtype, jnp.floating)
}


class Narrowing:
    """One dtype for all leaves, or a mapping in which the first pattern found in a path wins."""

    def __init__(self, dtype: Any) -> None:
        self._must_match = isinstance(dtype, Mapping)
        rules = dtype if isinstance(dtype, Mapping) else {} if dtype is None else {"": dtype}
        self._rules = [(_compile(pattern), _float_dtype(to)) for pattern, to in rules.items()]

    def __call__(
        self, paths: Sequence[tuple[Path, ...]], layouts: Sequence[Layout]
    ) -> Sequence[Layout]:
        if not self._rules:
            return layouts
        served, unused = [], {pattern for pattern, _ in self._rules}
        for names, layout in zip(paths, layouts, strict=True):
            dotted = [".".join(path) for path in names]
            rule = next((rule for rule in self._rules if any(map(rule[0].search, dotted))), None)
            if rule is not None:
                unused.discard(rule[0])
                if rule[1] is not None and _FLOAT_BITS.get(layout.dtype, 0) > _FLOAT_BITS[rule[1]]:
                    layout = intern_layout(layout.shape, rule[1], layout.sharding, layout.on_host)
            served.append(layout)
        if unused and self._must_match:
            raise InputError(
                f"dtype: the patterns {sorted(pattern.pattern for pattern in unused)} decide no "
                f"leaf. Paths look like {['.'.join(names[0]) for names in paths[:3]]}, and the "
                "first pattern found in a path wins. Correct, reorder or remove them."
            )
        return served


def _compile(pattern: Any) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InputError(
            f"dtype: expected a regular expression as a key, found {pattern!r}: {error}."
        ) from None


def _float_dtype(value: Any) -> np.dtype | None:
    if value is None:
        return None
    try:
        dtype = DTYPES[value] if isinstance(value, str) else np.dtype(value)
        if dtype in _FLOAT_BITS:
            return dtype
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"dtype: expected a floating type, such as 'bfloat16', found {value!r}.")
