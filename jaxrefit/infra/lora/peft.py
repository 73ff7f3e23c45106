"""Saves and loads the adapter directories of Hugging Face's PEFT."""

import collections
import math
import os
import uuid
from collections.abc import Iterator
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
from jaxrefit.hf.adapters import CONFIG, PREFIX, WEIGHTS
from jaxrefit.infra.forward import attach
from jaxrefit.infra.layers import (
    Layer,
)
from jaxrefit.infra.lora import qwix
from jaxrefit.infra.lora.adapter import Seed, Settings, check_dtype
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
    join_outputs,
    names_of,
    numbered,
    packed_with,
    to_tensors,
)
from jaxrefit.infra.lora.peft_fused import (
    Cut,
    cut_columns,
    is_gpt_oss,
    joined_columns,
    nesting_order,
)
from jaxrefit.infra.lora.peft_loading import Loader, Packing
from jaxrefit.infra.lora.peft_whole import (
    load_whole_modules,
    whole_modules,
)
from jaxrefit.infra.surgery import M, Pattern, operate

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
    config = PeftConfig(directory / CONFIG)
    modules, whole, metadata = _read(directory)
    version = metadata.get("jaxrefit")
    if interleaved is None and version is None:
        interleaved = is_gpt_oss(model, config.base_names)
    elif interleaved is None:
        interleaved = metadata.get(_INTERLEAVED) == "true"
    packing = Packing(interleaved, as_transformers=version != _VERSION_1)
    loader = Loader(config, modules, rename, tied_head, dtype, Seed.drawn_from(rngs), packing)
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


def _is_parameter(name: str, layer: Layer) -> bool:
    """Whether PEFT adapts this through ``target_parameters``, and not as a module."""
    return "b" in layer.roles or name.endswith(".weight")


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
        f"{PREFIX}{name}.{suffix}": tensor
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
        name = names_of(layer.site, layer.attribute, rename)[0]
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
        joined = packed_with(layer, name, rename)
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


def _read(directory: Location) -> tuple[dict[str, Tensors], dict[str, Tensors], dict[str, str]]:
    """The tensors of the adapters and those of whole modules, each by module, and the metadata."""
    if not (directory / WEIGHTS).exists() and (directory / "adapter_model.bin").exists():
        raise InputError(
            f"{directory}: expected {WEIGHTS}, found adapter_model.bin, a pickle, which can run "
            "code. Save it again in PEFT with safe_serialization=True."
        )
    modules: dict[str, Tensors] = {}
    whole: dict[str, Tensors] = {}
    with safetensors_io.Reader(directory / WEIGHTS) as reader:
        version = reader.metadata.get("jaxrefit")
        if version not in (None, _VERSION_1, _VERSION_2):
            raise CorruptError(
                f"{reader.path}: expected up to {_VERSION_2}, found {version}. Upgrade jaxrefit."
            )
        for key, info in reader.tensors.items():
            suffixes = _SUFFIXES if ".lora_" in key else (*BASE, *_WHOLE)
            suffix = next((s for s in suffixes if key.endswith(f".{s}")), None)
            if not (suffix and key.startswith(PREFIX) and jnp.issubdtype(info.dtype, jnp.floating)):
                raise MismatchError(
                    f"{reader.path}: cannot place {key}, {info}. Expected floating-point tensors "
                    f"named {PREFIX}<module>.<one of {', '.join(_SUFFIXES + _WHOLE)}>."
                )
            group = whole if suffix in _WHOLE else modules
            group.setdefault(key[len(PREFIX) : -len(suffix) - 1], {})[suffix] = reader.view(key)
    if not modules:
        raise MismatchError(f"{directory / WEIGHTS}: expected adapters, found no tensors of one.")
    return modules, whole, reader.metadata


def _write(directory: Location, files: _Files, overwrite: bool) -> None:
    """The old config is removed first and the new one added last, so the two files always agree."""
    with reporting(directory):
        if not overwrite and any((directory / name).exists() for name in (CONFIG, WEIGHTS)):
            raise InputError(
                f"{directory} holds an adapter already. Pass overwrite=True to replace it."
            )
    drafts = {name: directory / f".{uuid.uuid4().hex}.{name}" for name in (WEIGHTS, CONFIG)}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            safetensors_io.write(drafts[WEIGHTS], files.tensors, files.metadata)
            write_durably(drafts[CONFIG], files.config.encode())
            (directory / CONFIG).unlink(missing_ok=True)
            for name, draft in drafts.items():
                move(draft, directory / name)
            flush(directory)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"{directory}: cannot save the adapter: {error}") from error
