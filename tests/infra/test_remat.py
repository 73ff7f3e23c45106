import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, PartitionSpec

import jaxrefit as jr
from jaxrefit.infra.remat import (
    RematPolicy,
    auto_remat,
    get_gradient_checkpoint_policy,
    remat_layers,
)
from jaxrefit.recipes.decoder import MLP, Attention, Decoder, DecoderConfig, Layer
from tests.compiling import (
    cheap_module,  # noqa: F401
    quick_jit,
)
from tests.support import mesh, on_device

CONFIG = DecoderConfig(
    vocab_size=32,
    hidden_size=16,
    intermediate_size=56,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=8,
)
TOKENS = np.arange(4 * 24, dtype=np.int32).reshape(4, 24) % 32
X = np.linspace(-1, 1, 4 * 24 * 16, dtype=np.float32).reshape(4, 24, 16)
WIDE, LENGTH = 56, 24  # Only the MLP has the first axis, and only attention has the second twice.


def abstract(make):
    return nnx.eval_shape(lambda: make(nnx.Rngs(0)))


def concrete(make):
    """Weights from NumPy, which spares compiling each initializer."""
    rng = np.random.default_rng(0)
    graphdef, state = nnx.split(abstract(make))
    values = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), state)
    return nnx.merge(graphdef, on_device(values))


def decoder(rngs):
    return Decoder(CONFIG, rngs=rngs)


def residuals(model, x, call=lambda model, x: model(x)):
    """The activations that JAX's backward function holds."""
    graphdef, state = nnx.split(model)

    def backward(state, x):
        return jax.vjp(lambda state: call(nnx.merge(graphdef, state), x), state)[1]

    held = jax.tree.leaves(jax.eval_shape(backward, state, x))
    return [leaf for leaf in held if LENGTH in leaf.shape]


def saved_bytes(*args):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in residuals(*args))


def saved_parts(*args):
    shapes = [leaf.shape for leaf in residuals(*args) if leaf.dtype == np.float32]
    return any(WIDE in s for s in shapes), any(s.count(LENGTH) == 2 for s in shapes)


def rematerialized(model):
    modules = nnx.iter_modules(model)
    return sorted(
        ".".join(map(str, path)) for path, m in modules if type(m).__name__.startswith("Remat")
    )


def gradient(model, x):
    return quick_jit(nnx.grad(lambda model: (model(x) ** 2).mean()))(model)


def assert_close(found, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), found, expected
    )


class FeedForward(nnx.Module):
    def __init__(self, rngs):
        self.a, self.b = nnx.Linear(16, WIDE, rngs=rngs), nnx.Linear(WIDE, 16, rngs=rngs)

    def __call__(self, x):
        return self.b(nnx.gelu(self.a(x)))


class AttentionBlock(nnx.Module):
    """Its parts are known by their classes, and the names of its norms mislead."""

    def __init__(self, rngs):
        self.mix = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(16, rngs=rngs)
        self.dense = FeedForward(rngs)

    def __call__(self, x):
        x = x + self.mix(x)
        return x + self.dense(self.mlp_norm(x))


class Inline(nnx.Module):
    """It has no module for its MLP or its attention."""

    def __init__(self, rngs):
        self.attn_in = nnx.Linear(16, 16, rngs=rngs)
        self.mlp_in, self.out = nnx.Linear(16, WIDE, rngs=rngs), nnx.Linear(WIDE, 16, rngs=rngs)

    def __call__(self, x):
        x = nnx.softmax(jnp.einsum("btd,bsd->bts", self.attn_in(x), x)) @ x
        return self.out(nnx.gelu(self.mlp_in(x)))


class Scanned(nnx.Module):
    def __init__(self, rngs):
        make = nnx.vmap(lambda key: AttentionBlock(nnx.Rngs(key)))
        self.layers = make(jax.random.split(rngs(), 3))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        # No bias: under a batch norm its gradient is zero, and would be compared as rounding noise.
        kernel = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
        self.linear = nnx.Linear(4, 4, use_bias=False, kernel_init=lambda *_: kernel, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, train, activation="relu", *, repeats=1, scale=None):
        for _ in range(repeats):
            x = self.norm(self.linear(x), use_running_average=not train)
        x = self.dropout(
            {"relu": nnx.relu, "tanh": jnp.tanh}[activation](x), deterministic=not train
        )
        return x if scale is None else x * scale


def test_nothing_saveable_halves_the_decoders_residuals_with_the_same_gradients():
    model = concrete(decoder)
    changed = remat_layers(model)
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (changed, model)), strict=True))
    assert saved_bytes(changed, TOKENS) < saved_bytes(model, TOKENS) / 2
    assert_close(gradient(changed, TOKENS), gradient(model, TOKENS))
    assert rematerialized(changed) == ["layers.0", "layers.1"]
    assert rematerialized(model) == []


@pytest.mark.parametrize(
    ("make", "x"),
    [(decoder, TOKENS), (AttentionBlock, X), (Inline, X), (Scanned, X)],
    ids=["decoder", "foreign", "inline", "scanned"],
)
def test_a_part_policy_drops_its_part_and_keeps_the_other(make, x):
    model = abstract(make)
    pattern = "" if make is AttentionBlock else None
    for policy, kept in [
        ("mlp_notsaveable", (False, True)),
        ("attn_notsaveable", (True, False)),
        ("mlp_attn_notsaveable", (False, False)),
    ]:
        assert saved_parts(remat_layers(model, pattern=pattern, policy=policy), x) == kept


def test_a_part_policy_keeps_the_gradients_and_the_parts_classes():
    model = concrete(lambda rngs: nnx.Sequential(FeedForward(rngs), jnp.sin))
    changed = remat_layers(model, pattern="", policy="mlp_notsaveable")
    assert_close(gradient(changed, X), gradient(model, X))
    jax.eval_shape(changed, X)
    assert rematerialized(changed) == [""]


def test_a_part_policy_on_the_parts_own_class_saves_only_its_input():
    (cls,) = auto_remat(MLP, policy="mlp_notsaveable")
    model = abstract(lambda rngs: cls(CONFIG, dtype=jnp.float32, rngs=rngs))
    assert [leaf.shape for leaf in residuals(model, X)] == [X.shape]


def test_a_part_policy_works_in_jax_checkpoint():
    def under(name):
        policy = get_gradient_checkpoint_policy(name)
        return lambda model, x: jax.checkpoint(lambda: model(x), policy=policy)()

    model = abstract(decoder)
    assert saved_parts(model, TOKENS, under("mlp_notsaveable")) == (False, True)
    assert saved_parts(model, TOKENS, under("attn_notsaveable")) == (True, False)

    def named(model, x):
        wide = checkpoint_name(jnp.sin(model.a(x)), "mlp_hidden")
        return jnp.sin(checkpoint_name(jnp.sin(wide[..., :7]), "other"))

    policy = get_gradient_checkpoint_policy("mlp_notsaveable")
    held = residuals(
        abstract(FeedForward), X, lambda m, x: jax.checkpoint(named, policy=policy)(m, x)
    )
    assert {leaf.shape[-1] for leaf in held} == {16, 7}


def test_the_policies_save_less_and_less():
    model = abstract(decoder)
    names = ["none", "dots_saveable", "dots_with_no_batch_dims_saveable", "nothing_saveable"]
    sizes = [saved_bytes(remat_layers(model, policy=name), TOKENS) for name in names]
    assert sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize("prevent_cse", [True, False])
def test_prevent_cse_decides_on_the_barrier(prevent_cse):
    model = remat_layers(abstract(FeedForward), prevent_cse=prevent_cse)
    lowered = jax.jit(jax.grad(lambda model: model(X).sum())).lower(model)
    assert ("optimization_barrier" in lowered.as_text()) == prevent_cse


def test_the_offload_policy_moves_products_to_the_host():
    model = remat_layers(abstract(FeedForward), policy=RematPolicy.OFFLOAD_DOT_WITH_NO_BATCH_DIMS)
    jaxpr = jax.make_jaxpr(lambda model: jax.vjp(lambda m: m(X), model)[1])(model)
    on_host = [a.shape for a in jaxpr.out_avals if a.memory_space == jax.memory.Space.Host]
    assert on_host == [(4, 24, WIDE)]


def test_every_name_of_jax_is_known_and_an_unknown_one_lists_them():
    for name, policy in vars(jax.checkpoint_policies).items():
        if name != "offload_dot_with_no_batch_dims" and name.islower():
            assert get_gradient_checkpoint_policy(name) is policy
    assert get_gradient_checkpoint_policy(None) is jax.checkpoint_policies.everything_saveable
    with pytest.raises(jr.RefitError, match=r"'mlp_notsaveable'.*'save_only_these_names'.*'dots'"):
        get_gradient_checkpoint_policy("dots")


def test_keywords_flags_dropout_and_batch_statistics():
    before = dict(vars(Stateful))
    (cls,) = auto_remat(Stateful)
    x = jnp.arange(32.0).reshape(8, 4)

    def two_steps(model):
        loss = nnx.value_and_grad(lambda m: m(x, True, "tanh", repeats=2, scale=x).sum())
        return loss(model), loss(model), model(x=x, train=False), model

    *expected, plain = quick_jit(two_steps)(Stateful(nnx.Rngs(0)))
    *found, changed = quick_jit(two_steps)(cls(nnx.Rngs(0)))
    assert_close(found, expected)
    assert found[0][0] != found[1][0]
    counts_and_statistics = nnx.Any(nnx.RngCount, nnx.BatchStat)
    assert_close(nnx.state(changed, counts_and_statistics), nnx.state(plain, counts_and_statistics))
    assert np.any(changed.norm.mean[...])
    assert dict(vars(Stateful)) == before and isinstance(changed, Stateful)
    assert inspect.signature(cls.__call__) == inspect.signature(Stateful.__call__)


def test_what_a_call_writes_is_kept():
    class Writer(nnx.Module, pytree=False):
        depth = prefix = "its own"

        def __init__(self):
            self.calls, self.stale = nnx.Variable(0), nnx.Variable(0)

        def __call__(self, x, rngs, cache, log):
            self.calls.set_value(self.calls.get_value() + 1)
            self.seen = nnx.Intermediate(x + 1)
            del self.stale, cache["old"]
            cache["new"] = x * 2
            log.append(x * 3)
            rngs.noise()
            return {"self": self, "note": self.depth + self.prefix, "nothing": None}

    layer, rngs, cache, log = auto_remat(Writer)[0](), nnx.Rngs(noise=0), {"old": 0}, [5]
    result = layer(jnp.ones(()), rngs, cache, log=log)
    assert result == {"self": layer, "note": "its ownits own", "nothing": None}
    assert (layer.calls.get_value(), layer.seen[...], rngs.noise.count[...]) == (1, 2, 1)
    assert (cache, log) == ({"new": 2}, [5, 3]) and not hasattr(layer, "stale")


@pytest.mark.skipif(not hasattr(nnx, "capture"), reason="This Flax has no nnx.capture.")
def test_intermediates_are_captured_through_it():
    class Sower(nnx.Linear):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "doubled", 2 * x)
            return x

    layer = concrete(lambda rngs: auto_remat(Sower)[0](1, 1, rngs=rngs))
    _, captured = nnx.capture(layer, nnx.Intermediate)(jnp.ones(1))
    assert jax.tree.leaves(captured) == [2]


def test_an_attribute_that_a_call_adds_is_data_if_it_was_marked_so():
    class Recorder(nnx.Module):
        def __call__(self, x):
            self.history = nnx.data([x + 1])

    layer = auto_remat(Recorder)[0]()
    layer(jnp.ones(()))
    assert jax.tree.leaves(layer) == [2]


def test_a_model_that_jit_closes_over_can_be_read_but_not_written():
    model = remat_layers(concrete(FeedForward))
    with jax.checking_leaks():
        assert jax.eval_shape(jax.grad(lambda x: model(x).sum()), X).shape == X.shape
    stateful = remat_layers(Stateful(nnx.Rngs(0)))
    with pytest.raises(Exception, match="different trace level"):
        jax.eval_shape(lambda x: stateful(x, True), X[0, :, :4])


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_inputs(axis_type):
    model = concrete(FeedForward)
    expected = gradient(model, X)
    with jax.set_mesh(mesh((4,), axis_type)):
        x = jax.device_put(X, PartitionSpec("x"))
        found = jax.jit(jax.grad(lambda m, x: (m(x) ** 2).mean()))(remat_layers(model), x)
    assert_close(nnx.state(found), expected)


def test_equal_calls_give_equal_graphdefs_and_a_second_policy_replaces_the_first():
    model = abstract(decoder)
    for policy in RematPolicy:
        once = remat_layers(model, policy=policy)
        assert nnx.graphdef(once) == nnx.graphdef(remat_layers(model, policy=str(policy)))
        assert nnx.state(once) == nnx.state(model)
    assert nnx.graphdef(remat_layers(once)) == nnx.graphdef(remat_layers(model))
    assert nnx.graphdef(once) != nnx.graphdef(remat_layers(model))
    assert auto_remat(Layer) == (type(remat_layers(model).layers[0]),)


def test_a_subclass_of_a_rematerialized_class_can_be_rematerialized():
    class Child(auto_remat(FeedForward)[0]):
        def __call__(self, x):
            return jnp.sin(super().__call__(x))

    assert len(residuals(remat_layers(abstract(Child)), X)) == 1


@pytest.mark.parametrize("off", [None, "none", RematPolicy.NONE])
def test_none_turns_it_off(off):
    assert auto_remat(MLP, Attention, policy=off) == (MLP, Attention)
    assert rematerialized(remat_layers(abstract(decoder), policy=off)) == []


def test_which_layers_are_chosen():
    class Wrapper(nnx.Module):
        def __init__(self, rngs):
            self.body = decoder(rngs)
            self.blocks = nnx.Sequential(Inline(rngs), nnx.relu, nnx.Linear(1, 1, rngs=rngs))

    model = abstract(Wrapper)
    blocks = ["blocks.layers.0", "body.layers.0", "body.layers.1"]
    assert rematerialized(remat_layers(model)) == blocks
    assert rematerialized(remat_layers(model, pattern="layers.1")) == ["body.layers.1"]
    assert rematerialized(remat_layers(model, pattern=r"1\.mlp$")) == ["body.layers.1.mlp"]
    assert rematerialized(remat_layers(abstract(Scanned))) == ["layers"]
    assert rematerialized(remat_layers(abstract(Inline))) == [""]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: auto_remat(m), "found a Inline. Use remat_layers"),
        (lambda m: auto_remat(nnx.List), "List: expected a class with a __call__"),
        (lambda m: auto_remat(Inline, prevent_cse="no"), "prevent_cse: expected true or false"),
        (lambda m: remat_layers(m, policy="save_only_these_names"), "from its arguments"),
        (lambda m: remat_layers(m, policy=True), "policy: expected one of"),
        (lambda m: remat_layers(m, pattern="mpl_in"), "matches none.*mlp_in"),
        (lambda m: remat_layers(nnx.List([])), "a module with a __call__"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(jr.RefitError, match=message):
        call(abstract(Inline))


@pytest.mark.parametrize("pattern", [None, "up_proj"])
@pytest.mark.parametrize(
    ("change", "undo"),
    [
        (lambda m: jr.apply_lora_to_layers(m, lora_rank=2, verbose=False), jr.fold_lora),
        (lambda m: jr.quantize_linear_layers(m, verbose=False), jr.dequantize_linear_layers),
    ],
    ids=["lora", "int8"],
)
def test_it_composes_with_other_surgeries_in_either_order(change, undo, pattern):
    model = abstract(decoder)
    first = change(remat_layers(model, pattern=pattern))
    last = remat_layers(change(model), pattern=pattern)
    assert nnx.graphdef(first) == nnx.graphdef(last)
    assert rematerialized(undo(last)) == rematerialized(remat_layers(model, pattern=pattern))


def test_an_adapter_is_inside_the_rematerialized_call():
    adapted = jr.apply_lora_to_layers(abstract(FeedForward), lora_rank=5, verbose=False)
    assert any(5 in leaf.shape for leaf in residuals(adapted, X))
    changed = remat_layers(adapted, pattern="a|b")
    assert not any(5 in leaf.shape for leaf in residuals(changed, X))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: jr.apply_lora_to_layers(m, lora_rank=2, verbose=False),
        lambda m: jr.quantize_linear_layers(m, verbose=False),
        jr.apply_fp8_dot_general,
    ],
    ids=["lora", "int8", "fp8"],
)
def test_a_changed_projection_is_not_mistaken_for_a_block(change):
    assert rematerialized(remat_layers(change(abstract(Inline)))) == [""]


def test_experts_count_as_the_mlp():
    """With one sequence and one expert for each token, the experts see LENGTH rows."""
    config = dataclasses.replace(CONFIG, num_local_experts=3, num_experts_per_tok=1)
    model = abstract(lambda rngs: Decoder(config, rngs=rngs))
    assert saved_parts(model, TOKENS[:1]) == (True, True)
    assert saved_parts(remat_layers(model, policy="mlp_notsaveable"), TOKENS[:1]) == (False, True)
