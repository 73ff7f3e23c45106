"""Gives layers their adapters, folds them in, and moves them to and from a tree of their own."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxrefit.arrays.flax_compat import AS_GRAPH
from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.weights import flatten, path_finder, to_path
from jaxrefit.core.errors import InputError, MismatchError, check_flag
from jaxrefit.core.paths import format_path
from jaxrefit.core.progress import progress
from jaxrefit.core.schema import LeafInfo, Schema
from jaxrefit.infra.compressed import with_value
from jaxrefit.infra.forward import adapters_of, attach, detach
from jaxrefit.infra.layers import Layer, choose_layers, select_weights
from jaxrefit.infra.lora import qwix
from jaxrefit.infra.lora.adapter import (
    Adapter,
    Seed,
    Settings,
    check_alpha,
    check_dropout,
    check_dtype,
    check_rank,
    initial_factors,
)
from jaxrefit.infra.placement import has_values, put, sharding_of
from jaxrefit.infra.surgery import M, Pattern, check_model, holders, operate, sites

logger = logging.getLogger(__name__)


def apply_lora_to_layers(
    model: M,
    /,
    *,
    lora_rank: int,
    lora_pattern: Pattern | None = None,
    verbose: bool = True,
    rngs: nnx.Rngs | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    use_rslora: bool = False,
    use_dora: bool = False,
    rank_pattern: Mapping[str, int] | None = None,
    alpha_pattern: Mapping[str, float] | None = None,
    param_dtype: DTypeLike = jnp.float32,
    copy: bool = False,
) -> M:
    """Returns a model whose chosen layers have low-rank adapters, which at first change nothing.

    Train it with ``wrt=nnx.LoRAParam``. The weight of an adapted layer passes no gradient.

    >>> layer = apply_lora_to_layers(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), lora_rank=4)
    >>> layer.lora.lora_a.shape, layer.lora.lora_b.shape
    ((64, 4), (4, 32))

    Args:
        model: It is left unchanged. Its layers may be quantized or sparse.
        lora_rank: From 1 to 65,536.
        lora_pattern: Chooses layers by path. None takes every linear layer.
        verbose: Allows a progress bar.
        rngs: Seeds the adapters and their dropout. None is ``nnx.Rngs(0)``.
        lora_alpha: The update is scaled by ``alpha / rank``. None is each layer's rank.
        lora_dropout: The rate of dropout on an adapter's input. ``model.eval()`` turns it off.
        use_rslora: Scales by ``alpha / sqrt(rank)``.
        use_dora: Also learns the magnitude of each output's weights.
        rank_pattern: Other ranks for some of the chosen layers. The first pattern that is found
            in a layer's path decides.
        alpha_pattern: The same for alpha.
        param_dtype: The adapters' dtype. They compute in the dtype of their layer.
        copy: Also copies the base weights, so that donating the result spares ``model``.
    """
    verbose = check_flag("verbose", verbose)
    rank = check_rank("lora_rank", lora_rank)
    alpha = None if lora_alpha is None else check_alpha("lora_alpha", lora_alpha)
    dropout, dtype = check_dropout("lora_dropout", lora_dropout), check_dtype(param_dtype)
    rslora, dora = check_flag("use_rslora", use_rslora), check_flag("use_dora", use_dora)
    seed = Seed.drawn_from(rngs)
    with operate(model, copy=copy) as result:
        layers = choose_layers(result, lora_pattern, "lora_pattern")
        ranks = _by_pattern(layers, rank_pattern, "rank_pattern", check_rank)
        alphas = _by_pattern(layers, alpha_pattern, "alpha_pattern", check_alpha)
        adapters: dict[Any, Adapter] = {}
        for n, layer in enumerate(progress(layers, "adding adapters", verbose=verbose)):
            settings = Settings(
                rank=ranks.get(n, rank),
                alpha=alphas.get(n, alpha or float(ranks.get(n, rank))),
                dropout=dropout,
                rslora=rslora,
                dora=dora,
            )
            # Layers that use one weight in one way share an adapter, and so stay tied when folded.
            use = id(layer.weight), layer.roles, layer.is_embedding, settings
            if use not in adapters:
                values = initial_factors(layer, settings, dtype, seed)
                adapters[use] = Adapter(layer, settings, values, seed)
            attach(layer, adapters[use])
    return result


def fold_lora(model: M, /, *, copy: bool = False, lora_alpha: float | None = None) -> M:
    """Returns a model of plain layers, whose weights have the adapters added in.

    The sum is taken in float32 and rounded to the weight's dtype, so bfloat16 loses small updates.
    A quantized or sparse layer becomes a dense one. A layer that shares its variable with another
    use gets one of its own, so that the other use is unchanged.

    >>> layer = apply_lora_to_layers(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), lora_rank=4)
    >>> type(fold_lora(layer)) is nnx.Linear
    True

    Args:
        model: It is left unchanged. Its adapters may be Qwix's.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
        lora_alpha: The ``alpha`` of Qwix's adapters, if the model no longer holds its provider.
    """
    with operate(model, copy=copy) as result:
        qwix.convert(result, lora_alpha)
        layers, held = adapted_layers(result), holders(result)
        folded: dict[int, nnx.Variable] = {}
        for layer, adapter in layers:
            weight = layer.weight
            if adapter.settings.lookup_only:
                raise InputError(
                    f"{layer.name}: its adapter came from PEFT and changes only the lookup, so "
                    "folding would also change a head that is tied to it. If there is no such "
                    "head, load it with tied_head=False. Otherwise serve it unfolded."
                )
            if id(adapter) not in folded:
                folded[id(adapter)] = with_value(weight, adapter.folded(weight))
                if len(held[id(weight)]) > len(held[id(adapter)]):
                    logger.warning(
                        "%s is no longer tied, since the layers that shared its weight do not have "
                        "this adapter.",
                        layer.name,
                    )
            vars(layer.module)[layer.attribute] = folded[id(adapter)]
            detach(layer)
    return result


def adapted_layers(model: nnx.Module) -> list[tuple[Layer, Adapter]]:
    """Each adapted weight with its adapter. It is an error if ``model`` has other adapters too."""
    layers = []
    for site in sites(model):
        layers += [(Layer.at(site, name), x) for name, x in adapters_of(site.module).items()]
        if not isinstance(site.module, Adapter) and any(
            isinstance(value, nnx.LoRAParam) for value in vars(site.module).values()
        ):
            raise InputError(
                f"{site.name}: expected only adapters from apply_lora_to_layers or from Qwix, "
                f"found a {type(site.module).__name__}. Build the model from plain layers."
            )
    if not layers:
        raise InputError("model: expected adapters, found none. Call apply_lora_to_layers first.")
    return layers


def _by_pattern(
    layers: Sequence[Layer], rules: Any, argument: str, check: Callable[[str, Any], Any]
) -> dict[int, Any]:
    """The value for the index of each layer that a rule matches."""
    if not isinstance(rules, Mapping | None):
        raise InputError(f"{argument}: expected a mapping from patterns, found {rules!r}.")
    weights = [(layer.site, layer.attribute) for layer in layers]
    numbers = {(id(site.module), name): n for n, (site, name) in enumerate(weights)}
    values: dict[int, Any] = {}
    for pattern, value in (rules or {}).items():
        value = check(f"{argument}[{pattern!r}]", value)
        matched = select_weights(weights, pattern, argument)
        fresh = {numbers[id(site.module), name] for site, name in matched}.difference(values)
        if not fresh:
            raise InputError(
                f"{argument}: {pattern!r} applies to no layer, since earlier patterns match all of "
                "its layers and the first match wins. Put it first."
            )
        values.update(dict.fromkeys(fresh, value))
    return values


def split_lora_params(model: nnx.Module) -> dict[Any, Any]:
    """The adapters alone, as a nested dict of the model's own arrays.

    Alpha and the other settings stay with the model. For a refit, use
    ``nnx.state(model, nnx.LoRAParam)``, whose scales a ``Subscriber`` can check.

    >>> layer = apply_lora_to_layers(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), lora_rank=4)
    >>> jax.tree.map(jnp.shape, split_lora_params(layer))
    {'lora': {'lora_a': (64, 4), 'lora_b': (4, 32)}}
    """
    return nnx.to_pure_dict(_adapters(model))


def merge_lora_params(model: M, lora_tree: PyTree, *, copy: bool = False) -> M:
    """Returns a model with the adapters of ``lora_tree``, still separate from their layers.

    It works under ``jit`` and ``grad``, so a loss can be a function of the tree.

    >>> layer = apply_lora_to_layers(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), lora_rank=4)
    >>> ones = jax.tree.map(np.ones_like, split_lora_params(layer))
    >>> merge_lora_params(layer, ones).lora.lora_b[0, 0].item()
    1.0

    Args:
        model: It is left unchanged. It has adapters with the settings that the tree was made with.
        lora_tree: From ``split_lora_params``: the same paths, shapes and dtypes. Each array moves
            to where the adapter that it replaces lies.
        copy: Also copies the base weights, so that donating the result spares ``model``.
    """
    given = flatten(lora_tree)
    for leaf, (path, *_) in zip(given.leaves, given.paths, strict=True):
        if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            raise InputError(
                f"lora_tree, at {format_path(path)}: expected an array, found {leaf!r:.80}. "
                "Pass what split_lora_params returned."
            )
    with operate(model, copy=copy) as result:
        paths_of, variables = path_finder(result), nnx.to_flat_state(_adapters(result))
        expected = Schema(
            tuple(LeafInfo(tuple(paths_of(keys)), v.shape, v.dtype) for keys, v in variables)
        )
        found = Schema(
            tuple(
                LeafInfo(p, x.shape, x.dtype)
                for p, x in zip(given.paths, given.leaves, strict=True)
            )
        )
        advice = "The model needs adapters on the same layers, of the same rank and param_dtype."
        numbers = expected.match(found, "the model's adapters", advice).tolist()
        if len(set(numbers)) < len(numbers):
            keys = variables.paths[max(numbers, key=numbers.count)]
            raise MismatchError(
                f"{format_path(to_path(keys))}: shared in the model, but given more than once."
            )
        for number, leaf in zip(numbers, given.leaves, strict=True):
            variable = variables.leaves[number]
            sharding = sharding_of(variable.get_raw_value())
            if has_values(leaf) and (isinstance(leaf, np.ndarray) or sharding is not None):
                # A copy, since on CPU the result could share the caller's NumPy buffer.
                leaf = put(leaf.copy() if isinstance(leaf, np.ndarray) else leaf, sharding)
            variable.set_raw_value(leaf)
    return result


def _adapters(model: nnx.Module) -> nnx.State:
    check_model(model)
    state = nnx.state(model, nnx.LoRAParam, **AS_GRAPH)
    if not jax.tree.leaves(state):
        raise InputError(
            "model: expected adapters, found none. Call apply_lora_to_layers first: a tree of "
            "adapters holds neither alpha nor the other settings."
        )
    return state
