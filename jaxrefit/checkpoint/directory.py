"""Tells what a directory holds: a checkpoint, numbered steps, or what a killed save left.

A stored checkpoint may come from a save that renamed directories. If that was killed, it may have
left ``.NAME.tmp-*``, or ``.NAME.old``, which stands in while ``NAME`` holds no checkpoint.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jaxrefit.checkpoint import manifest, orbax_compat
from jaxrefit.checkpoint.orbax_compat import ITEM
from jaxrefit.core.errors import InputError
from jaxrefit.core.threads import in_parallel
from jaxrefit.files.access import (
    reporting,
    resolve,
)
from jaxrefit.files.buckets import Location, PathLike

MARKER = ".saving"  # This file, or a draft whose name begins so, shows that a save has begun.
SCRATCH = re.compile(r"\.(.+)\.tmp-[0-9a-f]{12}", re.DOTALL)
OLD = re.compile(r"\.(.+)\.old", re.DOTALL)
STEP = re.compile("0|[1-9][0-9]*")
_ORBAX_STEP = re.compile("(.+_)?([0-9]+)")  # Orbax can add a prefix, and pad with zeros.

T = TypeVar("T")


def has_manifest(path: Location) -> bool:
    with reporting(path):
        return (path / manifest.FILE).is_file()


def find(path: Location) -> Location | None:
    """The directory that holds jaxrefit's checkpoint ``path``, if there is one."""
    if has_manifest(path):
        return path
    with reporting(path):
        old = stand_in(path)
        stands_in = has_manifest(old) and _is_vacant(path)
        return old if stands_in else None


def find_any(path: Location) -> Location | None:
    """``find``, which also takes plain Orbax's checkpoints, and ours that have lost a manifest."""
    return find(path) or (path if _has_orbax_files(path) else None)


def locate(given: PathLike) -> Location:
    """``find_any``, with an error that says what is there instead."""
    path = resolve(given)
    found = find_any(path)
    if found is not None:
        return found
    with reporting(path):
        if is_unfinished(path):
            raise InputError(f"{path}: expected a checkpoint, found a save that has not finished.")
        inside = names_in(path)
        if inside:
            last = max(inside, key=lambda name: (len(name), name))
            raise InputError(
                f"{path}: expected a checkpoint, found a directory of them. Name one, such as "
                f"{path / last}, or use Checkpointer."
            )
        problem = "a file" if path.is_file() else "nothing"
        if path.is_dir():
            problem = f"no {manifest.FILE} in it, and no finished save of Orbax's"
    raise InputError(f"{path}: expected a checkpoint, found {problem}.")


def names_in(parent: Location) -> list[str]:
    """The finished checkpoints in a directory."""
    names = _checkpoint_names(parent)
    found = map_in(parent, lambda name: find_any(parent / name), names)
    return [name for name, path in zip(names, found, strict=True) if path is not None]


def own_steps(parent: Location) -> dict[int, Location]:
    """The steps that have a manifest, oldest first. Retention counts and deletes only these."""
    numbers = sorted(map(int, filter(STEP.fullmatch, _checkpoint_names(parent))))
    paths = map_in(parent, lambda number: find(parent / str(number)), numbers)
    return {n: path for n, path in zip(numbers, paths, strict=True) if path is not None}


def steps_in(parent: Location) -> dict[int, Location]:
    """The finished steps in a directory, oldest first. It looks into no other entry.

    A run of Orbax's may give all its steps one prefix, and jaxrefit may have continued it with
    plain numbers. Any other name with a prefix, such as ``sft_2000``, is a neighbour of the run.
    """

    def step_at(name: str) -> Location | None:
        ours = find(parent / name)
        if ours is not None:
            return ours if STEP.fullmatch(name) else None
        return parent / name if _has_orbax_files(parent / name) else None

    # Where two directories have one number, the one with the plainer name comes last, and wins.
    names = sorted(_checkpoint_names(parent), key=len, reverse=True)
    matches = list(filter(None, map(_ORBAX_STEP.fullmatch, names)))
    runs: dict[str, dict[int, Location]] = {}
    for match, path in zip(matches, map_in(parent, step_at, [m[0] for m in matches]), strict=True):
        if path is not None:
            runs.setdefault(match[1] or "", {})[int(match[2])] = path
    steps = runs.pop("", {})
    if len(runs) > 1 and not steps:
        raise InputError(
            f"{parent}: expected the steps of one run, found the prefixes {sorted(runs)}. Move the "
            "others away, or name one step to load_checkpoint."
        )
    if len(runs) == 1:
        (earlier,) = runs.values()
        first = min(steps, default=math.inf)
        steps |= {number: path for number, path in earlier.items() if number < first}
    return dict(sorted(steps.items()))


def check_free(path: Location, overwrite: bool) -> None:
    """Refuses to replace a checkpoint unasked, and to replace anything else at all."""
    with reporting(path):
        if find(path):
            if not overwrite:
                raise InputError(
                    f"{path} already holds a checkpoint. Pass overwrite=True to replace it."
                )
        elif not _is_vacant(path):
            found = "a file" if path.is_file() else "other files"
            if orbax_compat.is_from_jaxrefit(path):
                found = f"one that has lost its {manifest.FILE}"
            elif orbax_compat.is_finished(path):
                found = "one of plain Orbax's, which jaxrefit never replaces"
            raise InputError(
                f"{path}: expected nothing, an empty directory or a checkpoint, found {found}. "
                "Choose another path."
            )


def _has_orbax_files(path: Location) -> bool:
    with reporting(path):
        return orbax_compat.is_finished(path) and not is_unfinished(path)


def _is_vacant(path: Location) -> bool:
    """Whether a path that has no manifest holds nothing that a save must spare."""
    return not path.is_file() and (not listing(path) or is_unfinished(path))


def is_unfinished(path: Location) -> bool:
    """Whether a directory that has no manifest holds what a save or a deletion left."""
    names = listing(path)
    if names == [ITEM]:  # A process may write there after its save has been given up.
        folders = listing(path / ITEM)
        return (path / ITEM).is_dir() and all(map(manifest.FOLDER.fullmatch, folders))
    return any(map(is_marker, names))


def is_marker(name: str) -> bool:
    return name == MARKER or name.startswith(f"{MARKER}.")


def listing(folder: Location) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _checkpoint_names(parent: Location) -> list[str]:
    """The names in a directory, with ``NAME`` for ``.NAME.old``."""
    with reporting(parent):
        return sorted({old[1] if (old := OLD.fullmatch(x)) else x for x in listing(parent)})


def map_in(where: Location, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """In a bucket, where each call waits for requests, the calls run in parallel."""
    if isinstance(where, Path):
        return [function(item) for item in items]
    return list(in_parallel(((0, functools.partial(function, item)) for item in items), 0))


def stand_in(path: Location) -> Location:
    return path.parent / f".{path.name}.old"
