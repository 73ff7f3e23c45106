"""Hugging Face safetensors directories, loaded straight onto a mesh and saved from one."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxrefit.arrays import transfers
from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.arrays.shares import all_processes
from jaxrefit.arrays.transfers import spans_processes
from jaxrefit.arrays.weights import Flat, clone_modules, flatten
from jaxrefit.checkpoint.hf_names import (
    Names,
    Piece,
    can_cast,
    check_ties,
    check_used,
    converted,
    extent,
    pieces_of,
    same_bits,
    tiling_problem,
)
from jaxrefit.checkpoint.state import ARRAYS, check_values, fill_array, spec_of
from jaxrefit.core import dtypes
from jaxrefit.core.boxes import Box, copy_bits, overlap, slices
from jaxrefit.core.errors import InputError, MismatchError, check_flag, listed, one_sided
from jaxrefit.core.group import Group
from jaxrefit.core.paths import Path, format_path
from jaxrefit.core.progress import progress
from jaxrefit.files.access import resolve
from jaxrefit.files.buckets import BucketPath, PathLike
from jaxrefit.files.safetensors_io import TensorInfo, checked_info
from jaxrefit.hf import directory as hf_directory
from jaxrefit.hf.dequantized import DequantizingReader
from jaxrefit.hf.quantized import quantization_config
from jaxrefit.hf.scales import find_scales
from jaxrefit.hf.ties import is_head, tied_heads


def list_hf(directory: PathLike, *, dequantize: bool = False) -> dict[str, jax.ShapeDtypeStruct]:
    """The name, shape and dtype of each tensor in a Hugging Face directory. It reads no data.

    With ``dequantize``, each quantized weight is listed as the float32 that ``load_hf`` gives.
    """
    with _open(directory, dequantize) as files:
        return {name: jax.ShapeDtypeStruct(*info) for name, info in files.tensors.items()}


def _open(directory: PathLike, dequantize: bool) -> hf_directory.Reader:
    reader = DequantizingReader if check_flag("dequantize", dequantize) else hf_directory.Reader
    return reader(resolve(directory))


def load_hf(
    directory: PathLike,
    target: PyTree = None,
    *,
    names: Names = None,
    cast: bool = False,
    tied: Mapping[str, str] | None = None,
    ignore: str | Sequence[str] = (),
    dequantize: bool = False,
) -> PyTree:
    """Returns weights like ``target``, with the values of a Hugging Face directory.

    Every name, shape and dtype is checked first. Then the host holds one leaf at a time. From a
    disk, each process reads only what its own devices need.

    Args:
        directory: A path, or a ``gs://`` or ``s3://`` URL. It holds ``model.safetensors``, or
            shards and their index.
        target: A pytree, an ``nnx.State`` or a module, of arrays or ``jax.ShapeDtypeStruct``s,
            which give the shardings. It is not changed. None gives a dict of every tensor by name.
        names: A function or a mapping from a leaf's dotted path to a tensor's name, an
            ``HFTensor``, a list of them, or None to keep the target's value. A path that a mapping
            lacks is its own name.
        cast: Whether a float of 16 bits or more may be rounded or widened to its leaf's dtype.
        tied: Maps a name that the files may leave out to the name that then serves for it, and
            the other way round. The default follows ``tie_word_embeddings`` in ``config.json``.
        ignore: Regular expressions, searched in the names of tensors that may go unused.
        dequantize: Reads each weight of a quantized checkpoint as one float tensor, in its leaf's
            dtype. The schemes are those of ``export.quantize_like``.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_hf(directory, {"norm": {"weight": np.ones(2, np.float32)}})
    ...     load_hf(directory)
    {'norm.weight': Array([1., 1.], dtype=float32)}
    """
    cast = check_flag("cast", cast)
    target = list_hf(directory, dequantize=dequantize) if target is None else target
    flat = flatten(clone_modules(target))
    check_used(names, flat.paths)
    choices = [
        _choices(leaf, paths, names) for leaf, paths in zip(flat.leaves, flat.paths, strict=True)
    ]
    with _open(directory, dequantize) as files:
        wanted = {piece.name for leaf in choices for pieces in leaf for piece in pieces}
        ties = _stored_ties(files, wanted) if tied is None else check_ties(tied)
        plan = _Plan(files, ties, _patterns(ignore))
        jobs = []
        for leaf, paths, options in zip(flat.leaves, flat.paths, choices, strict=True):
            label = format_path(paths[0])
            jobs.append((leaf, plan.add(label, leaf, options, cast), spec_of(leaf, label)))
        plan.check()
        return flat.rebuild([plan.load(*job) for job in progress(jobs, "loading")])


def _choices(leaf: Any, paths: Sequence[Path], names: Names) -> list[list[Piece]]:
    """The pieces that fill a leaf, once for each of its paths that ``names`` does not leave out."""
    if not isinstance(leaf, ARRAYS):
        raise InputError(
            f"{format_path(paths[0])}: expected an array, found {type(leaf).__name__}."
        )
    choices = (pieces_of(names, ".".join(path), leaf.shape) for path in paths)
    return [pieces for pieces in choices if pieces]


def _stored_ties(files: hf_directory.Reader, wanted: set[str]) -> dict[str, str]:
    config = hf_directory.read_config(files.directory)
    return tied_heads(
        config, wanted, files.tensors, lambda a, b: same_bits(files.view(a), files.view(b))
    )


class _Plan:
    """Matches leaves with tensors, and collects all that is wrong before any data is read."""

    def __init__(
        self, files: hf_directory.Reader, ties: Mapping[str, str], ignore: list[re.Pattern[str]]
    ) -> None:
        self.files, self.ignore = files, ignore
        self.dequantized = files.quantized if isinstance(files, DequantizingReader) else {}
        self.twins = {**ties, **{kept: left_out for left_out, kept in ties.items()}}
        self.boxes: dict[str, set[Box]] = defaultdict(set)
        self.copies: set[tuple[str, str]] = set()  # A tensor that is read, and one tied to it.
        self.absent: set[str] = set()
        self.problems: dict[str, str] = {}

    def stored(self, name: str) -> str | None:
        return next((n for n in (name, self.twins.get(name)) if n in self.files.tensors), None)

    def add(self, label: str, leaf: Any, choices: list[list[Piece]], cast: bool) -> list[Piece]:
        """Returns the first of a leaf's ``_choices`` that the files have."""
        if not choices:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise InputError(f"{label}: names gives it no tensor, and it has no value to keep.")
            return []
        found = [pieces for pieces in choices if all(self.stored(piece.name) for piece in pieces)]
        pieces, *others = found or choices
        for other in others:
            for pair in zip(pieces, other, strict=False):
                if all(piece.name in self.files.tensors for piece in pair):
                    self.copies.add((pair[0].name, pair[1].name))
        for piece in pieces:
            if (name := self.stored(piece.name)) is None:
                self.absent.add(piece.name)
                continue
            self.boxes[name].add(piece.in_tensor)
            shape, dtype = self.files.tensors[name]
            if piece.stops_short(shape):  # ignore= excuses unused slices, and never a wrong shape.
                self.problems[name] = f"expected shape {extent([piece.in_tensor])}, found {shape}"
            may_cast = cast or name in self.dequantized
            if dtype != leaf.dtype and not (may_cast and can_cast(dtype, leaf.dtype)):
                advice = "; cast=True converts it" if can_cast(dtype, leaf.dtype) else ""
                self.problems[name] = f"expected {leaf.dtype} for {label}, found {dtype}{advice}"
        return pieces

    def ignored(self, name: str) -> bool:
        return any(pattern.search(name) for pattern in self.ignore)

    def check(self) -> None:
        tensors = self.files.tensors
        for name, boxes in self.boxes.items():
            if (twin := self.twins.get(name)) in tensors and twin not in self.boxes:
                self.copies.add((name, twin))
            self._check_shape(name, list(boxes), tensors[name])
        used = self.boxes.keys() | {copy for _, copy in self.copies}
        unused = {name for name in tensors.keys() - used if not self.ignored(name)}
        if self.absent or unused or self.problems:
            raise MismatchError(
                f"{self.files.directory}: the tensors do not match the target:"
                + one_sided(self.absent, "in the target, but not in the files", unused)
                + one_sided(unused, "in the files, but not in the target")
                + listed([f"{name}: {problem}" for name, problem in self.problems.items()])
                + self._advice()
            )
        for name, copy in sorted(self.copies):
            if name != copy and not same_bits(self.files.view(name), self.files.view(copy)):
                raise MismatchError(
                    f"{self.files.directory}: {copy} is tied to {name}, but the two differ. "
                    "Untie them (tie_word_embeddings, or the target) to load both."
                )

    def _advice(self) -> str:
        config = hf_directory.read_config(self.files.directory)
        if self.dequantized or quantization_config(config) is None:
            return ""
        return "\nThe checkpoint is quantized. To load it into floats, pass dequantize=True."

    def _check_shape(self, name: str, boxes: list[Box], info: TensorInfo) -> None:
        shape = extent(boxes)
        fits = all(len(box) == len(info.shape) for box in boxes) and all(
            np.less_equal(shape, info.shape)
        )
        if not fits or (shape != info.shape and not self.ignored(name)):
            self.problems[name] = f"expected shape {shape}, found {info.shape}"
        elif not self.ignored(name) and (problem := tiling_problem(boxes, shape)):
            self.problems[name] = f"expected leaves that use all of it once, but {problem}"

    def load(self, leaf: Any, pieces: list[Piece], spec: ShardedSpec) -> Any:
        if not pieces:
            return leaf

        # Every shard would otherwise repeat a download, or the copy that a reshape may make.
        @functools.lru_cache(maxsize=None if isinstance(self.files.directory, BucketPath) else 1)
        def values(piece: Piece) -> np.ndarray:
            name = self.stored(piece.name) or piece.name
            return piece.to_leaf(self.files.view_box(name, piece.in_tensor))

        def fill(box: Box, shard: np.ndarray) -> None:
            for piece in pieces:
                shared = overlap(piece.in_leaf, box)
                if shared:
                    part = converted(values(piece)[shared[0]], shard.dtype, piece.name)
                    copy_bits(shard[shared[1]], part)

        return fill_array(spec, fill)


def _patterns(ignore: str | Sequence[str]) -> list[re.Pattern[str]]:
    try:
        return [
            re.compile(pattern) for pattern in ([ignore] if isinstance(ignore, str) else ignore)
        ]
    except (re.error, TypeError) as error:
        raise InputError(
            f"ignore: expected regular expressions, found {ignore!r}: {error}."
        ) from None


def save_hf(
    directory: PathLike,
    weights: PyTree,
    *,
    names: Names = None,
    dtype: DTypeLike | None = None,
    config: Mapping[str, Any] | None = None,
    tied: Mapping[str, str] | None = None,
    max_shard_bytes: int = hf_directory.MAX_SHARD_BYTES,
    overwrite: bool = False,
) -> None:
    """Writes weights as a Hugging Face directory, with one leaf on the host at a time.

    Args:
        directory: A path, which is made if need be, or a ``gs://`` or ``s3://`` URL.
        weights: A pytree, an ``nnx.State`` or a module. A variable that a module shares is written
            once, and not as ``lm_head.weight`` if it has another name.
        names: As in ``load_hf``. None leaves a leaf out.
        dtype: What floats of 16 bits or more are stored as, apart from quantization scales. The
            default is each leaf's own dtype.
        config: The content of ``config.json``.
        tied: Maps a name to leave out to the name that must have the same bits. The default
            follows ``tie_word_embeddings`` in ``config``.
        max_shard_bytes: Above this size the weights are split over several files, with an index.
        overwrite: Whether to replace weights, or another ``config.json``. Other files stay.

    If arrays span processes, all of them make this call, and process 0 writes.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_hf(directory, {"norm": {"weight": np.ones(2, np.float32)}}, dtype="bfloat16")
    ...     list_hf(directory)
    {'norm.weight': ShapeDtypeStruct(shape=(2,), dtype=bfloat16)}
    """
    flat = flatten(weights)
    group = all_processes("save_hf") if any(map(spans_processes, flat.leaves)) else Group()
    with group.call():
        overwrite = check_flag("overwrite", overwrite)
        tensors = _Tensors(flat, names, _stored_dtype(dtype), group)
        ties = tied_heads(config, tensors.infos) if tied is None else check_ties(tied)
        for left_out, kept in ties.items():
            tensors.tie(left_out, kept)

        # Process 0 asks for each leaf as it needs it, and the others help to gather that leaf.
        def ask_for(number: int | None) -> int | None:
            return group.run_on_leader("leaf", None, lambda _: number, after_long_work=True)

        if not group.is_leader:
            for number in iter(lambda: ask_for(None), None):
                transfers.gather_to_host(flat.leaves[number], group)
            return
        hf_directory.write(
            resolve(directory),
            tensors.infos,
            functools.partial(tensors.fetch, announce=ask_for),
            config=config,
            max_shard_bytes=max_shard_bytes,
            overwrite=overwrite,
        )
        ask_for(None)


class _Tensors:
    """The tensors that some weights make, each built when it is asked for."""

    def __init__(self, flat: Flat, names: Names, dtype: np.dtype | None, group: Group) -> None:
        check_used(names, flat.paths)
        self.leaves, self.group = flat.leaves, group
        self.labels = [format_path(paths[0]) for paths in flat.paths]
        self.pieces: dict[str, list[tuple[int, Piece]]] = defaultdict(list)
        self.held: dict[int, np.ndarray] = {}
        tensor_names = []
        for number, (leaf, paths) in enumerate(zip(flat.leaves, flat.paths, strict=True)):
            choices = _choices(leaf, paths, names)
            pieces = min(choices, key=lambda pieces: is_head(pieces[0].name), default=[])
            tensor_names.append(pieces[0].name if pieces else "")
            if pieces:
                check_values(leaf, self.labels[number])
            for piece in pieces:
                self.pieces[piece.name].append((number, piece))
        if not self.pieces:
            raise InputError("weights: expected at least one array to save, found none.")
        self.dtypes = [leaf.dtype for leaf in flat.leaves]
        if dtype is not None:
            by_path = find_scales([".".join(paths[0]) for paths in flat.paths], self.dtypes)
            by_name = find_scales(tensor_names, self.dtypes)
            for number, own in enumerate(self.dtypes):
                if can_cast(own) and not (by_path[number] or by_name[number]):
                    self.dtypes[number] = dtype
        self.infos = {name: self._info(name) for name in self.pieces}

    def _info(self, name: str) -> TensorInfo:
        numbers, boxes = zip(*((n, piece.in_tensor) for n, piece in self.pieces[name]), strict=True)
        dtypes, shape = {self.dtypes[n] for n in numbers}, extent(boxes)
        problem = "their dtypes differ" if len(dtypes) > 1 else tiling_problem(boxes, shape)
        if problem:
            sources = ", ".join(self.labels[n] for n in numbers[:4])
            raise InputError(
                f"{name}: expected leaves that fill it once, but {problem}: {sources}."
            )
        return checked_info(name, jax.ShapeDtypeStruct(shape, dtypes.pop()))

    def tie(self, left_out: str, kept: str) -> None:
        if left_out in self.infos and kept in self.infos:
            if not same_bits(self.fetch(left_out), self.fetch(kept)):
                raise InputError(
                    f"{left_out} is tied to {kept}, but the two differ. "
                    "Untie them (tie_word_embeddings, or tied=) to save both."
                )
            del self.infos[left_out]

    def fetch(self, name: str, announce: Callable[[int], object] | None = None) -> np.ndarray:
        """Builds a tensor. ``announce`` is called before each leaf is gathered."""
        tensor = np.empty(*self.infos[name])
        for number, piece in self.pieces[name]:
            if number not in self.held:  # Stacked experts make many tensors of one leaf, in a row.
                self.held.clear()
                if announce is not None:
                    announce(number)
                self.held[number] = transfers.gather_to_host(self.leaves[number], self.group)
            part = converted(self.held[number][slices(piece.in_leaf)], tensor.dtype, name)
            copy_bits(tensor[slices(piece.in_tensor)], piece.to_tensor(part))
        return tensor


def _stored_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    parsed = dtypes.parse_dtype(dtype)
    if parsed is not None and can_cast(parsed):
        return parsed
    raise InputError(f"dtype: expected a float type of 16 bits or more, found {dtype!r}.")
