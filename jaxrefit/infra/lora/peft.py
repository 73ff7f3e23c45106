"""Saves and loads the adapter directories of Hugging Face's PEFT."""

import collections
import dataclasses
import difflib
import math
import os
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxrefit.arrays.shares import all_processes
from jaxrefit.arrays.transfers import spans_processes
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.errors import CorruptError, InputError, MismatchError, StoreError, check_flag
from jaxrefit.core.group import Group
from jaxrefit.files import safetensors_io
from jaxrefit.files.access import flush, move, reporting, resolve, write_durably
from jaxrefit.files.buckets import Location
from jaxrefit.infra.forward import attach
from jaxrefit.infra.layers import (
    Layer,
    check_unwrapped,
    has_several_weights,
    known_weights,
    weight_names,
)
from jaxrefit.infra.lora import qwix
from jaxrefit.infra.lora.adapter import Adapter, Seed, Settings, check_dtype
from jaxrefit.infra.lora.apply import adapted_layers
from jaxrefit.infra.lora.peft_format import (
    BASE,
    EMBEDDING,
    LINEAR,
    MAGNITUDE,
    LowRank,
    PeftConfig,
    Rename,
    Tensors,
    as_head,
    check_name,
    config_text,
    from_adapter,
    from_tensors,
    join_matrices,
    join_outputs,
    numbered,
    renamed,
    to_factors,
    to_tensors,
)
from jaxrefit.infra.lora.peft_fused import (
    Cut,
    cut_columns,
    is_gpt_oss,
    joined_columns,
    nesting_order,
)
from jaxrefit.infra.lora.peft_whole import (
    Parameter,
    changed_base,
    load_whole_modules,
    parameters_of,
    whole_modules,
)
from jaxrefit.infra.surgery import M, Pattern, Site, operate

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Version 2 is for packed experts. It nests them as transformers does, and may interleave them.
_VERSION_1 = "jaxrefit.adapter/1"
_VERSION_2 = "jaxrefit.adapter/2"
_INTERLEAVED = "jaxrefit.interleaved"
_SUFFIXES = (*LINEAR, *EMBEDDING, MAGNITUDE, *BASE)
_WHOLE = ("weight", "bias")


class _Files(NamedTuple):
    """What an adapter directory holds. ``metadata`` is that of the weights file."""

    tensors: dict[str, np.ndarray]
    metadata: dict[str, str]
    config: str


def save_peft_adapter(
    path: str | os.PathLike[str],
    model: nnx.Module,
    *,
    rename: Rename | None = None,
    tied_head: str | bool | None = None,
    base_model: str | None = None,
    overwrite: bool = False,
    modules_to_save: Pattern | None = None,
    lora_alpha: float | None = None,
    interleaved: bool | None = None,
) -> None:
    """Writes the adapters of ``model`` as a directory that PEFT and vLLM load.

    If the model spans several processes, all of them make this call, and the first one writes.

    >>> import tempfile
    >>> from jaxrefit import apply_lora_to_layers
    >>> base = nnx.Dict(proj=nnx.Linear(64, 32, rngs=nnx.Rngs(0)))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_peft_adapter(directory, apply_lora_to_layers(base, lora_rank=2))
    ...     load_peft_adapter(directory, base).proj.lora.lora_a.shape
    (64, 2)

    Args:
        path: The directory, on a disk or in a bucket. It is made if need be.
        model: It has adapters, which may be Qwix's.
        rename: Maps a layer's dotted path to its name in the PyTorch model. For stacked layers,
            ``*`` in that name stands for the layer's number. A list of names cuts the weight into
            that many modules: its experts, or else equal shares of its outputs. For unequal
            shares, return a mapping from each name to its number of outputs.
        tied_head: Needed only if an embedding has an adapter. If the model also uses that table
            as its head, the head's name in the PyTorch model, such as ``"lm_head"``; else False.
        base_model: Recorded as ``base_model_name_or_path``.
        overwrite: Allows replacing the adapter that is there.
        modules_to_save: Chooses layers and norms that were trained whole, to be stored too.
            Those that ``load_peft_adapter`` replaced are stored in any case.
        lora_alpha: The ``alpha`` of Qwix's adapters, if the model no longer holds its provider.
        interleaved: Whether expert weights that share a name take turns in PyTorch's parameter, as
            in gpt-oss, or stand side by side. None interleaves them if ``base_model`` or a class
            of the model names gpt-oss.
    """
    _check_options(rename, tied_head, interleaved)
    if not isinstance(base_model, str | None):
        raise InputError(f"base_model: expected a model's name, found {base_model!r}.")
    overwrite = check_flag("overwrite", overwrite)
    if interleaved is None:
        interleaved = is_gpt_oss(model, [base_model])
    files = _contents(
        model, rename, tied_head, modules_to_save, lora_alpha, base_model, interleaved
    )
    group = all_processes("peft") if any(map(spans_processes, flatten(model).leaves)) else Group()
    with group.call():
        group.run_on_leader(
            "write",
            None,
            lambda _: _write(resolve(path), files, overwrite),
            after_long_work=True,
        )


def load_peft_adapter(
    path: str | os.PathLike[str],
    model: M,
    *,
    rename: Rename | None = None,
    tied_head: str | bool | None = None,
    param_dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs | None = None,
    copy: bool = False,
    lora_alpha: float | None = None,
    interleaved: bool | None = None,
) -> M:
    """Returns ``model`` with the adapters of a PEFT directory, and with their settings.

    A tensor that fits no layer, and a setting that jaxrefit does not implement, are errors. As in
    PEFT, dropout starts off: ``model.train()`` turns it on.

    Args:
        path: The directory, on a disk or in a bucket.
        model: The base, without adapters on those layers. If it has Qwix's adapters, those take
            the values instead, and keep their settings. It is left unchanged.
        rename: As for ``save_peft_adapter``: from a layer's path here to its name there.
        tied_head: As for ``save_peft_adapter``. PEFT's adapter on an embedding does not reach a
            tied head, and so cannot be folded, unless this says that there is none, or names a
            head that has the same adapter.
        param_dtype: The adapters' dtype.
        rngs: Seeds dropout. None is ``nnx.Rngs(0)``.
        copy: Also copies the base weights, so that donating the result spares ``model``.
        lora_alpha: As for ``save_peft_adapter``.
        interleaved: As for ``save_peft_adapter``. None follows a directory that jaxrefit saved.
            For another, it looks for gpt-oss in the config's base model and in the model's classes.
    """
    _check_options(rename, tied_head, interleaved)
    directory, dtype = resolve(path), check_dtype(param_dtype)
    config = PeftConfig(directory / _CONFIG)
    modules, whole, metadata = _read(directory)
    version = metadata.get("jaxrefit")
    if interleaved is None and version is None:
        interleaved = is_gpt_oss(model, config.base_names)
    elif interleaved is None:
        interleaved = metadata.get(_INTERLEAVED) == "true"
    packing = _Packing(interleaved, as_transformers=version != _VERSION_1)
    loader = _Loader(config, modules, rename, tied_head, dtype, Seed.drawn_from(rngs), packing)
    with operate(model, copy=copy) as result:
        load_whole_modules(result, whole, config, rename, tied_head)
        with operate(result) as plain:
            adapted_by_qwix = qwix.remove(plain, lora_alpha)
        if adapted_by_qwix:
            qwix.store(result, lora_alpha, loader.load(plain, adapted_by_qwix))
        else:
            for layer, adapter in loader.load(result):
                attach(layer, adapter)
    return result


def _check_options(rename: object, tied_head: object, interleaved: object) -> None:
    if interleaved is not None:
        check_flag("interleaved", interleaved)
    if rename is not None and not callable(rename):
        raise InputError(f"rename: expected a function from a path to a name, found {rename!r}.")
    if not (tied_head is None or tied_head is False or (isinstance(tied_head, str) and tied_head)):
        raise InputError(f"tied_head: expected a name, False or None, found {tied_head!r}.")


def _names(site: Site, attribute: str, rename: Rename | None) -> list[str | Cut]:
    """PEFT's name for a weight, from each of its paths, with ``*`` still in it."""
    own = (attribute,) if has_several_weights(site.module) else ()
    return [renamed(".".join((*path, *own)), rename) for path in site.paths]


def _is_parameter(name: str, layer: Layer) -> bool:
    """Whether PEFT adapts this through ``target_parameters``, and not as a module."""
    return "b" in layer.roles or name.endswith(".weight")


def _packed_with(layer: Layer, name: str, rename: Rename | None) -> list[Layer]:
    """The expert weights of a layer that PyTorch joins, as gate and up are in ``gate_up_proj``."""
    site = layer.site
    others = weight_names(site.module) if "b" in layer.roles else []
    joined = [Layer.at(site, x) for x in others if name in _names(site, x, rename)]
    return joined or [layer]


def _contents(
    model: nnx.Module,
    rename: Rename | None,
    tied_head: str | bool | None,
    modules_to_save: Pattern | None,
    lora_alpha: float | None,
    base_model: str | None,
    interleaved: bool,
) -> _Files:
    with operate(model) as converted:
        qwix.convert(converted, lora_alpha, base_values=False)
    settings: dict[str, Settings] = {}
    modules: dict[str, Tensors] = {}
    parameters: dict[str, list[str]] = collections.defaultdict(list)  # By their module.
    for layer, name, adapter, is_parameter in _named_adapters(converted, rename, interleaved):
        found = {name: to_tensors(adapter, embedding=layer.is_embedding)}
        if layer.is_embedding and _has_head(layer, adapter.settings, tied_head):
            found[str(tied_head)] = as_head(found[name])
        for key in found:
            check_name(layer.site, key, settings)
            settings[key] = adapter.settings
        modules |= found
        if is_parameter:
            parameters[name.rpartition(".")[0]].append(name)
    for module, names in parameters.items():
        # PEFT wraps a module once for each of its parameters, the first of them innermost.
        names.sort(key=nesting_order)
        for depth, name in enumerate(reversed(names)):
            modules[module + ".base_layer" * depth] = modules.pop(name)
    whole = whole_modules(converted, modules_to_save, rename, tied_head, settings)
    flat = {
        f"{_PREFIX}{name}.{suffix}": tensor
        for name, tensors in (modules | whole).items()
        for suffix, tensor in tensors.items()
    }
    packed = [name for names in parameters.values() for name in names]
    metadata = {"format": "pt", "jaxrefit": _VERSION_1}
    if packed:
        metadata |= {"jaxrefit": _VERSION_2, _INTERLEAVED: "true" if interleaved else "false"}
    return _Files(flat, metadata, config_text(settings, packed, list(whole), base_model))


def _named_adapters(
    model: nnx.Module, rename: Rename | None, interleaved: bool
) -> Iterator[tuple[Layer, str, LowRank, bool]]:
    """Each adapter as PEFT sees it, with its name, and whether that names a parameter."""
    adapted = adapted_layers(model)
    on_host = {(id(x.module), x.attribute): from_adapter(x, adapter) for x, adapter in adapted}
    for layer, own in adapted:
        if (id(layer.module), layer.attribute) not in on_host:
            continue  # It went out with another weight of its layer.
        name = _names(layer.site, layer.attribute, rename)[0]
        if isinstance(name, Cut):
            known = own.peft_widths if len(own.peft_widths) == len(name.names) else ()
            if known.count(None) > 1 and name.widths is None:
                raise InputError(
                    f"rename: for {layer.name}, expected a mapping from names to widths, found a "
                    "list. Its modules differ in width, and the loaded adapter did not tell all."
                )
            columns = cut_columns(layer, name, known)
            for n, whole in enumerate(on_host[id(layer.module), layer.attribute]):
                for k, part in enumerate(name.names):
                    share = whole.matrix(k) if "b" in layer.roles else whole.outputs(columns[k])
                    yield layer, numbered(part, n), share, False
            continue
        is_parameter = _is_parameter(name, layer)
        if is_parameter and "." not in name:
            raise InputError(
                f"{layer.name}: its axes are {layer.roles!r}, so PEFT needs the name of a module's "
                f"parameter, such as 'mlp.experts.down_proj', found {name!r}. Give it with rename=."
            )
        joined = _packed_with(layer, name, rename)
        stacks = [on_host.pop((id(x.module), x.attribute), None) for x in joined]
        for n in range(math.prod(layer.stack)):
            parts = [stack[n] if stack else None for stack in stacks]
            adapter = join_outputs(parts, joined_columns(joined, interleaved))
            yield layer, numbered(name, n), adapter, is_parameter


def _has_head(layer: Layer, settings: Settings, tied_head: str | bool | None) -> bool:
    if settings.lookup_only or tied_head is False:
        return False
    if tied_head is None:
        raise InputError(
            f"{layer.site.name}: here a tied head shares an embedding's adapter, and in PEFT it "
            "needs its own. Pass tied_head='lm_head', or False if the model has no tied head."
        )
    if settings.dora:
        raise InputError(
            f"{layer.site.name}: PEFT cannot express DoRA that an embedding shares with its head. "
            "Fold the adapters, or leave the embedding out."
        )
    return True


class _Packing(NamedTuple):
    """How a file holds packed experts.

    Attributes:
        interleaved: Whether weights that share a parameter take turns in its outputs.
        as_transformers: Whether a module's parameters are nested in the order of transformers.
            In version 1 they are in the order of the model's own weights.
    """

    interleaved: bool
    as_transformers: bool


class _Loader:
    """Finds the layer for each adapter of a file. ``_modules`` holds those that have none yet."""

    def __init__(
        self,
        config: PeftConfig,
        modules: dict[str, Tensors],
        rename: Rename | None,
        tied_head: str | bool | None,
        dtype: np.dtype,
        seed: Seed,
        packing: _Packing,
    ) -> None:
        self._packing = packing
        self._config, self._modules, self._rename = config, modules, rename
        self._tied_head, self._dtype, self._seed = tied_head, dtype, seed
        self._packed: dict[str, LowRank] = {}  # Several of our weights may share one of these.

    def load(self, model: nnx.Module, more: Sequence[Layer] = ()) -> list[tuple[Layer, Adapter]]:
        """``more`` are weights of ``model`` to consider beside those of a registered type."""
        weights = [*known_weights(model), *((x.site, x.attribute) for x in more)]
        unique = {(id(site.module), attribute): (site, attribute) for site, attribute in weights}
        loaded, known = [], []
        in_order = list(unique.values())
        if self._packing.as_transformers:  # Parameters of one shape are told apart by this alone.
            in_order.sort(key=self._nesting_order)
        for site, attribute in in_order:
            for name in _names(site, attribute, self._rename):
                first = [numbered(x, 0) for x in ([name] if isinstance(name, str) else name.names)]
                known += first
                if any(map(self._has, first)):
                    layer = Layer.at(site, attribute)
                    loaded.append((layer, self._adapter(layer, name)))
                    break
        if self._modules:
            name = min(self._modules)
            raise MismatchError(
                f"No layer takes the adapter of {name}, one of {len(self._modules)} left. "
                f"The nearest names are {difflib.get_close_matches(name, known, 3, 0)}. Map the "
                "model's paths with rename=. A tied head can only share its embedding's adapter."
            )
        check_unwrapped(model, [layer.site for layer, _ in loaded])
        return loaded

    def _nesting_order(self, weight: tuple[Site, str]) -> int:
        site, attribute = weight
        name = _names(site, attribute, self._rename)[0]
        return nesting_order(name) if isinstance(name, str) else 0

    def _has(self, name: str) -> bool:
        return name in self._packed or bool(self._keys(name))

    def _keys(self, name: str) -> list[str]:
        """Where the file may hold an adapter. That of a parameter is under its module's name."""
        if not (self._config.targets_parameter(name) or name.endswith(".weight")):
            return [name] if name in self._modules else []
        wrappers = (name.rpartition(".")[0] + ".base_layer" * depth for depth in range(8, -1, -1))
        return [key for key in wrappers if key in self._modules]

    def _adapter(self, layer: Layer, name: str | Cut) -> Adapter:
        widths = self._widths(name) if isinstance(name, Cut) and "b" not in layer.roles else []
        table = self._modules.get(name) if layer.is_embedding and isinstance(name, str) else None
        stack = [self._one_layer(layer, name, n) for n in range(math.prod(layer.stack))]
        found = [one for one in stack if one is not None]
        if len(found) < len(stack) or len({one.settings for one in found}) > 1:
            raise MismatchError(
                f"{layer.site.name}: expected an adapter of one rank and alpha for each of its "
                f"{len(stack)} stacked layers, under a name from rename= with * for the number."
            )
        settings = found[0].settings
        if table is not None and self._tied_head is not False:
            settings = dataclasses.replace(
                settings, lookup_only=not self._take_head(layer, table, settings)
            )
        adapter = Adapter(layer, settings, to_factors(layer, found, self._dtype), self._seed)
        if widths and any(width and width * len(widths) != layer.size("o") for width in widths):
            adapter.peft_widths = tuple(widths)
        adapter.eval()
        return adapter

    def _widths(self, cut: Cut, n: int = 0) -> list[int | None]:
        """The outputs of each module's adapter in the file, or None where it has none."""
        widths = []
        for name in cut.names:
            factor = self._modules.get(numbered(name, n), {}).get(LINEAR[1])
            widths.append(len(factor) if factor is not None and factor.ndim == 2 else None)
        return widths

    def _one_layer(self, layer: Layer, name: str | Cut, n: int) -> LowRank | None:
        if isinstance(name, Cut):
            if not any(self._has(numbered(part, n)) for part in name.names):
                return None
            columns = cut_columns(layer, name, self._widths(name, n))
            parts = [
                self._take(numbered(part, n), layer, n, 1, own)
                for part, own in zip(name.names, columns, strict=True)
            ]
            return join_matrices(parts) if "b" in layer.roles else join_outputs(parts, columns)
        joined = _packed_with(layer, name, self._rename)
        key = numbered(name, n)
        outputs = sum(x.size("o") for x in joined)
        whole = self._packed.get(key) if "*" in name or not n else None
        whole = whole or self._take(key, layer, n, layer.size("b"), slice(0, outputs))
        if whole is None or len(joined) == 1:
            return whole
        self._packed[key] = whole
        columns = joined_columns(joined, self._packing.interleaved)
        return whole.outputs(columns[[x.attribute for x in joined].index(layer.attribute)])

    def _take(self, name: str, layer: Layer, n: int, matrices: int, rows: slice) -> LowRank | None:
        """Removes a module's adapter from the file's. ``rows`` are the outputs that it has."""
        keys, shape = self._keys(name), (rows.stop - rows.start, layer.size("i"))
        if not keys:
            return None

        def fits(key: str) -> bool:  # The file does not say which parameter a wrapper is for.
            a, b = (self._modules[key].get(suffix, np.zeros(0)).shape for suffix in LINEAR)
            return (*b[:1], *a[1:]) == shape

        key = next(filter(fits, keys), keys[0])
        if (
            matrices > 1
            and self._config.may_swap_experts
            and (shape[0] == shape[1] or not fits(key))
        ):
            raise MismatchError(
                f"{name}: PEFT before 0.19 may have stored this adapter with its inputs and "
                "outputs swapped. Merge it in that release, and load the merged weights."
            )
        tensors = self._modules.pop(key)
        settings = self._config.settings(name if self._config.targets_parameter(name) else key)
        adapter = from_tensors(key, tensors, settings, layer, matrices, shape[0])
        _check_base(key, tensors, layer, n, slice(None) if layer.is_embedding else rows)
        return adapter

    def _take_head(self, layer: Layer, embedding: Tensors, settings: Settings) -> bool:
        """Removes the head's adapter from the file's, if it is the embedding's, transposed."""
        name = self._tied_head
        if not isinstance(name, str) or name not in self._modules:
            return False
        head, twin = self._modules[name], as_head(embedding)
        if self._config.settings(name) != settings or head.keys() - set(BASE) != twin.keys():
            return False
        if not all(np.array_equal(head[key], twin[key]) for key in twin):
            return False
        _check_base(name, self._modules.pop(name), layer, 0, slice(None))
        return True


def _check_base(name: str, tensors: Tensors, layer: Layer, n: int, rows: slice) -> None:
    """PEFT would load a stored copy of a base weight over the model's own."""
    for suffix in set(BASE) & set(tensors):
        ours: Parameter | None = Parameter.of_layer(layer)
        if suffix == BASE[1]:
            ours = parameters_of(layer.site, stacked=False).get("bias")
        if ours is None or not ours.holds(tensors[suffix], n, rows):
            raise changed_base(f"{name}.{suffix}", layer.site)


def _read(directory: Location) -> tuple[dict[str, Tensors], dict[str, Tensors], dict[str, str]]:
    """The tensors of the adapters and those of whole modules, each by module, and the metadata."""
    if not (directory / _WEIGHTS).exists() and (directory / "adapter_model.bin").exists():
        raise InputError(
            f"{directory}: expected {_WEIGHTS}, found adapter_model.bin, a pickle, which can run "
            "code. Save it again in PEFT with safe_serialization=True."
        )
    modules: dict[str, Tensors] = {}
    whole: dict[str, Tensors] = {}
    with safetensors_io.Reader(directory / _WEIGHTS) as reader:
        version = reader.metadata.get("jaxrefit")
        if version not in (None, _VERSION_1, _VERSION_2):
            raise CorruptError(
                f"{reader.path}: expected up to {_VERSION_2}, found {version}. Upgrade jaxrefit."
            )
        for key, info in reader.tensors.items():
            suffixes = _SUFFIXES if ".lora_" in key else (*BASE, *_WHOLE)
            suffix = next((s for s in suffixes if key.endswith(f".{s}")), None)
            if not (
                suffix and key.startswith(_PREFIX) and jnp.issubdtype(info.dtype, jnp.floating)
            ):
                raise MismatchError(
                    f"{reader.path}: cannot place {key}, {info}. Expected floating-point tensors "
                    f"named {_PREFIX}<module>.<one of {', '.join(_SUFFIXES + _WHOLE)}>."
                )
            group = whole if suffix in _WHOLE else modules
            group.setdefault(key[len(_PREFIX) : -len(suffix) - 1], {})[suffix] = reader.view(key)
    if not modules:
        raise MismatchError(f"{directory / _WEIGHTS}: expected adapters, found no tensors of one.")
    return modules, whole, reader.metadata


def _write(directory: Location, files: _Files, overwrite: bool) -> None:
    """The old config is removed first and the new one added last, so the two files always agree."""
    with reporting(directory):
        if not overwrite and any((directory / name).exists() for name in (_CONFIG, _WEIGHTS)):
            raise InputError(
                f"{directory} holds an adapter already. Pass overwrite=True to replace it."
            )
    drafts = {name: directory / f".{uuid.uuid4().hex}.{name}" for name in (_WEIGHTS, _CONFIG)}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            safetensors_io.write(drafts[_WEIGHTS], files.tensors, files.metadata)
            write_durably(drafts[_CONFIG], files.config.encode())
            (directory / _CONFIG).unlink(missing_ok=True)
            for name, draft in drafts.items():
                move(draft, directory / name)
            flush(directory)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"{directory}: cannot save the adapter: {error}") from error
