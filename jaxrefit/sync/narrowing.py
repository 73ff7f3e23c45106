"""A Publisher's ``dtype``: which leaves are served in a narrower floating type."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.core.dtypes import FLOATS, itemsize_bits, parse_dtype
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path
from jaxrefit.hf.scales import find_scales

ServedDTypes = DTypeLike | Mapping[str, DTypeLike | None] | None

_FLOAT_BITS = {dtype: itemsize_bits(dtype) for dtype in FLOATS}


class Narrowing:
    """One dtype for all leaves, or a mapping in which the first pattern found in a path wins.

    It never widens a leaf, and never narrows the scales of quantized weights.
    """

    def __init__(self, dtype: ServedDTypes) -> None:
        self._must_match = isinstance(dtype, Mapping)
        rules = dtype if isinstance(dtype, Mapping) else {} if dtype is None else {"": dtype}
        self._rules = [(_compile(pattern), _float_dtype(to)) for pattern, to in rules.items()]

    def __call__(
        self, paths: Sequence[tuple[Path, ...]], specs: Sequence[ShardedSpec]
    ) -> Sequence[ShardedSpec]:
        if not self._rules:
            return specs
        dtypes = self.dtypes(paths, [spec.dtype for spec in specs])
        return list(map(_with_dtype, specs, dtypes))

    def dtypes(self, paths: Sequence[tuple[Path, ...]], dtypes: Sequence[Any]) -> list[Any]:
        served, unused = [], {pattern for pattern, _ in self._rules}
        scales = _find_scales(tuple(names[0] for names in paths), tuple(dtypes))
        for names, dtype, is_scale in zip(paths, dtypes, scales, strict=True):
            rule = self._rule_for(names)
            if rule is not None:
                unused.discard(rule[0])
                wider = rule[1] is not None and _FLOAT_BITS.get(dtype, 0) > _FLOAT_BITS[rule[1]]
                if wider and not is_scale:
                    dtype = rule[1]
            served.append(dtype)
        if unused and self._must_match:
            raise InputError(
                f"dtype: the patterns {sorted(pattern.pattern for pattern in unused)} match no "
                "leaf, or only leaves that an earlier pattern took. Paths look like "
                f"{['.'.join(names[0]) for names in paths[:3]]}. Correct, reorder or remove them."
            )
        return served

    def _rule_for(self, paths: tuple[Path, ...]) -> tuple[re.Pattern[str], np.dtype | None] | None:
        for rule in self._rules:
            if not rule[0].pattern or any(rule[0].search(".".join(path)) for path in paths):
                return rule
        return None


@functools.lru_cache(maxsize=8)  # Every publish asks about the same tree.
def _find_scales(paths: tuple[Path, ...], dtypes: tuple[Any, ...]) -> list[bool]:
    return find_scales([".".join(path) for path in paths], dtypes)


@functools.lru_cache(maxsize=4096)  # A spec caches what it derives, so equal ones are shared.
def _with_dtype(spec: ShardedSpec, dtype: np.dtype) -> ShardedSpec:
    return spec if dtype == spec.dtype else dataclasses.replace(spec, dtype=dtype)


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
    dtype = parse_dtype(value)
    if dtype in FLOATS:
        return dtype
    raise InputError(f"dtype: expected a floating type, such as 'bfloat16', found {value!r}.")
