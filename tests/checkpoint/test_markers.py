import copy
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxrefit as jr
from jaxrefit.checkpoint import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    StrictHandling,
    filter_out_empty_flatten_tensor,
    list_checkpoint,
    load_preprocess,
    mark_like,
    save_preprocess,
)
from tests.checkpoint.states import assert_same_state
from tests.support import BF16, abstract, assert_same_bits, noise, on_device, sharding

W = np.arange(6, dtype=np.float32).reshape(2, 3)
EMPTY = np.zeros((0, 3), np.float32)


def fused(qkv, key=None):
    """Six columns of queries, and one each of keys and values."""
    return ShardedTensorFactory(
        qkv,
        lambda x: {"q": x[..., :6], "k": x[..., 6:7], "v": x[..., 7:]},
        lambda parts: jnp.concatenate([parts[name] for name in "qkv"], -1),
        key=key,
    )


def trained(params, seed=0):
    """Adam's state after a step, with a first moment in a dtype of its own."""
    tx = optax.adam(0.1, mu_dtype=jnp.bfloat16)
    rng = np.random.default_rng(seed)
    state = jax.eval_shape(tx.init, params)
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), state)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_fused_and_separate_projections_read_each_other_with_their_moments(axis_type, tmp_path):
    def marked(state):
        params = jax.tree.map(fused, state["params"])
        return {"params": params, "optimizer": mark_like(state["optimizer"], params)}

    def split(x):
        return {"q": x[:, :6], "k": x[:, 6:7], "v": x[:, 7:]} if x.ndim else x

    def placed(tree, shape):
        columns = sharding(shape, None, "x", axis_type=axis_type)
        return jax.tree.map(lambda x: jax.device_put(x, columns if x.ndim else None), tree)

    params = {"attn": np.arange(32, dtype=np.float32).reshape(4, 8)}
    state = {"params": params, "optimizer": trained(params)}
    separate = jax.tree.map(split, state)
    jr.save_checkpoint(tmp_path / "fused", marked(placed(state, (8,))))
    assert_same_bits(jr.load_checkpoint(tmp_path / "fused", abstract(separate)), separate)
    assert_same_bits(jr.load_checkpoint(tmp_path / "fused")["params"], separate["params"])

    jr.save_checkpoint(tmp_path / "separate", separate)
    target = placed(jax.tree.map(np.zeros_like, state), (2,))
    loaded = jr.load_checkpoint(tmp_path / "separate", marked(target))
    assert_same_bits(loaded, state)
    assert loaded["optimizer"][0].mu["attn"].sharding == target["params"]["attn"].sharding


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_unrolled_and_scanned_layers_read_each_other_with_their_moments(axis, tmp_path):
    def marked(state):
        params = [
            ShardedTensor(w, key="params.w", stack=(i, 3), stack_axis=axis)
            for i, w in enumerate(state["params"])
        ]
        return {"params": params, "optimizer": mark_like(state["optimizer"], params, root="params")}

    params = [noise((4, 2), np.float32, seed) for seed in range(3)]
    state = {"params": params, "optimizer": trained(params)}
    scanned = jax.tree.map(
        lambda x: {"w": np.stack(x, axis)} if type(x) is list else x,
        state,
        is_leaf=lambda x: type(x) is list,
    )
    rows = sharding((4,), "x")
    placed = jax.tree.map(lambda x: jax.device_put(x, rows if x.ndim else None), state)
    jr.save_checkpoint(tmp_path / "unrolled", marked(placed))
    assert_same_bits(jr.load_checkpoint(tmp_path / "unrolled", scanned), scanned)
    assert_same_bits(jr.load_checkpoint(tmp_path / "unrolled")["params"], params)

    jr.save_checkpoint(tmp_path / "scanned", on_device(scanned))
    loaded = jr.load_checkpoint(tmp_path / "scanned", marked(placed))
    assert_same_bits(loaded, state)
    assert loaded["optimizer"][0].nu[2].sharding == rows


def test_a_factory_stacks_the_layers_of_a_module_and_its_optimizer(tmp_path):
    class Layers(nnx.Module):
        def __init__(self, w):
            self.layers = nnx.data(w)

    def start(w):
        model = Layers(jax.tree.map(nnx.Param, w))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    model, optimizer = start([jnp.ones(2), jnp.full(2, 3.0)])
    optimizer.update(model, nnx.state(model))
    jr.save_checkpoint(tmp_path, {"model": model, "optimizer": optimizer})
    target, moments = start(jnp.zeros((2, 2)))
    target = jax.tree.map(lambda x: ShardedTensorFactory(x, list, jnp.stack), target)
    loaded = jr.load_checkpoint(
        tmp_path, {"model": target, "optimizer": mark_like(moments, target)}
    )
    assert_same_bits(loaded["model"].layers[...], np.stack([w[...] for w in model.layers]))
    nu = optimizer.opt_state[0].nu["layers"]
    expected = np.stack([nu[0][...], nu[1][...]])
    assert_same_bits(loaded["optimizer"].opt_state[0].nu["layers"][...], expected)


def test_mark_like_follows_masks_and_skips_factored_moments():
    params = {"big": jnp.zeros((128, 128)), "count": jnp.zeros(2)}
    marked = {name: ShardedTensor(w, key=f"old.{name}") for name, w in params.items()}

    def keys(tx):
        leaves = jax.tree.leaves(mark_like(jax.eval_shape(tx.init, params), marked, prefix="o"))
        return [leaf.key for leaf in leaves if isinstance(leaf, ShardedTensor)]

    masked = optax.masked(optax.scale_by_adam(), {"big": True, "count": False})
    assert keys(masked) == ["o.inner_state.mu.old.big", "o.inner_state.nu.old.big"]
    assert keys(optax.scale_by_factored_rms()) == ["o.v.old.count"]
    assert keys(optax.sgd(0.1)) == []
    with pytest.raises(jr.RefitError, match="expected a subtree that mirrors params"):
        mark_like(optax.adam(0.1).init(params), {"params": marked})


def test_a_key_follows_a_leaf_and_a_loose_shape_pads_and_crops(tmp_path):
    table = noise((6, 4))
    jr.save_checkpoint(tmp_path, {"a.b": [table]})
    wanted = jax.ShapeDtypeStruct((8, 3), BF16, sharding=sharding((4,), "x"))
    target = {"moved": ShardedTensor(wanted, key='"a.b"."0"', allow_shape_mismatch=True)}
    expected = np.zeros((8, 3), BF16)
    expected[:6] = table[:, :3]
    assert_same_bits(jr.load_checkpoint(tmp_path, target), {"moved": expected})
    with pytest.raises(jr.RefitError, match=r"target has bfloat16\[24\]"):
        flat = ShardedTensor(table.ravel(), key='"a.b".0', allow_shape_mismatch=True)
        jr.load_checkpoint(tmp_path, flat)


def test_objects_non_persistent_values_and_empty_parts(tmp_path):
    position = {"rng": np.random.default_rng(1).bit_generator.state, "seen": np.arange(3)}
    position["key"] = jax.random.key(1)
    halves = ShardedTensorFactory(W, lambda x: (x[:0], x), jnp.concatenate)
    state = {"at": ShardedObject(position), "log": LocalNonpersistentObject(print), "w": halves}
    jr.save_checkpoint(tmp_path, state)
    assert_same_state(jr.load_checkpoint(tmp_path), {"at": position, "log": None, "w": (EMPTY, W)})
    target = state | {"at": ShardedObject(None), "log": LocalNonpersistentObject("mine")}
    assert_same_state(jr.load_checkpoint(tmp_path, target), {"at": position, "log": "mine", "w": W})


def test_a_factory_that_does_not_undo_itself_is_refused(tmp_path):
    jr.save_checkpoint(tmp_path, [W])
    with pytest.raises(jr.RefitError, match=r"expected float32\[2, 3\] from merge_fn, found f"):
        jr.load_checkpoint(tmp_path, ShardedTensorFactory(W, lambda x: [x], jnp.stack))


def test_preprocessing_splits_a_tree_and_copies_nothing():
    tensor, at, local = ShardedTensor(W, key="k"), ShardedObject(7), LocalNonpersistentObject(len)
    halves = ShardedTensorFactory(W, lambda x: {"all": x, "none": x[:0]}, len, key="f")
    state = {
        "list": [W, 3, EMPTY, local],
        "nested": {"t": tensor, "gone": ShardedTensor(EMPTY)},
        "at": at,
        "f": halves,
        "plain": {"none": None, "empty": ()},
    }
    before = copy.copy(state), list(state["list"]), dict(state["nested"])
    seen = []
    sharded, common = save_preprocess(state, True, lambda c: seen.append(c.pop("plain")))
    assert seen == [state["plain"]]
    assert common == {"list": [None, 3, None, None], "plain": state["plain"]}
    part = sharded.pop("f")
    assert list(part) == ["all"] and part["all"].key == "f.all" and part["all"].data is W
    assert sharded == {"list": [W, None, None, None], "nested": {"t": tensor}, "at": at}

    sharded, nonpersistent, factories = load_preprocess(state)
    assert sharded.pop("f")["all"].data == jax.ShapeDtypeStruct(W.shape, W.dtype)
    kept = {"nested": {"t": tensor}, "at": at, "plain": state["plain"]}
    assert sharded == kept | {"list": [W, 3, None, None]}
    assert nonpersistent == {"list": [None, None, None, len]}
    assert list(factories) == ["f"] and factories["f"].data is None and halves.data is W

    filtered = filter_out_empty_flatten_tensor(state)
    assert filtered == kept | {"list": [W, 3, None, local], "f": halves}
    assert before == (state, state["list"], state["nested"])


def deleted():
    array = jnp.ones(2)
    array.delete()
    return array


def slices(*stacks, last=W):
    return [ShardedTensor(w, key="s", stack=s) for w, s in zip((W, last), stacks, strict=False)]


def holds_itself():
    state = []
    state.append(state)
    return state


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": W, "b": ShardedTensor(W, key="a")}, "a: expected one leaf"),
        (lambda: {"a": 1, "b": ShardedTensor(EMPTY, key="a")}, "a: expected one leaf"),
        (lambda: {0: W, "0": W}, "0: expected one leaf"),
        (lambda: slices((0, 2)), r"s: expected each of 2 slices exactly once, found slices \[0\]"),
        (lambda: slices((0, 2), (0, 2)), "exactly once"),
        (lambda: slices((0, 2), (1, 3)), "s: expected slices that agree"),
        (lambda: slices((0, 2), (1, 2), last=W.T), "slices that agree"),
        (lambda: {"a": deleted()}, "a: expected a live array"),
        (lambda: {"a": fused(deleted())}, "a: expected a live array"),
        (lambda: {"a": abstract(W)}, "a: .* found a ShapeDtypeStruct"),
        (lambda: {"a": np.array(["text"])}, "a: expected a numeric"),
        (lambda: {"a": W.astype(">f4")}, "a: expected a numeric"),
        (lambda: {"a": np.ma.array(W)}, "a: .* masked"),
        (lambda: {"a": [{1, 2}]}, r"a\.0: .* found set"),
        (lambda: {"a": ShardedObject([print])}, "a: .* found builtin"),
        (lambda: {"a": {1.5: W}}, "Under a: expected string or integer keys"),
        (lambda: {"a": ShardedTensorFactory(W, lambda x: [1], len)}, "only arrays"),
        (lambda: {"a": ShardedTensorFactory(W, lambda x: x[9], len)}, "a: build_fn failed"),
        (lambda: ShardedTensor(W, key="a..b"), "expected a dotted path"),
        (lambda: ShardedTensor(W, stack=(2, 2)), "expected i below n"),
        (lambda: ShardedTensor(W, stack=(0, 2), stack_axis=3), "stack_axis"),
        (lambda: ShardedTensor(nnx.Param(W)), "found Param"),
        (holds_itself, "holds itself"),
    ],
)
def test_a_bad_state_is_refused_before_anything_is_written(make, message, tmp_path):
    with pytest.raises(jr.RefitError, match=message):
        save_preprocess(make())
    with pytest.raises(jr.RefitError, match=message):
        jr.save_checkpoint(tmp_path / "c", make())
    assert not list(tmp_path.iterdir())


def test_validation_can_be_skipped_and_refuses_tracers():
    sharded, _ = save_preprocess(slices((0, 2)), False, lambda common: 1 / 0)
    assert sharded[0].stack == (0, 2)
    with pytest.raises(jr.RefitError, match="found a tracer"):
        jax.eval_shape(save_preprocess, {"a": W})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    jr.save_checkpoint(path, {"both": W, "old": 1})
    assert list_checkpoint(path).values == {"old": "1"}
    return path


@pytest.mark.parametrize(
    ("strict", "on_unexpected", "on_missing"),
    [
        ("raise_all", "error", "error"),
        (True, "error", "error"),
        ("raise_unexpected", "error", None),
        (StrictHandling.ASSUME_OK_UNEXPECTED, "error", None),
        ("log_all", "warning", "warning"),
        (False, "warning", "warning"),
        ("log_unexpected", "warning", None),
        ("return_all", (set(), {"new"}), ({"old"}, set())),
        ("return_unexpected", (set(), {"new"}), (set(), set())),
        ("ignore_all", None, None),
    ],
)
def test_each_mode_treats_one_sided_keys_as_documented(
    strict, on_unexpected, on_missing, saved, caplog
):
    cases = [
        ({"both": W, "old": 1, "new": W + 1}, on_unexpected, "new: unexpected: in the target, but"),
        ({"both": W}, on_missing, "old: missing: in the checkpoint, but not in the target"),
    ]
    for expected, outcome, message in cases:
        target = expected | {"both": abstract(W)}
        if outcome == "error":
            with pytest.raises(jr.RefitError, match=message):
                jr.load_checkpoint(saved, target, strict=strict)
            continue
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            result = jr.load_checkpoint(saved, target, strict=strict)
        if isinstance(outcome, tuple):
            result, *keys = result
            assert tuple(keys) == outcome
        assert_same_state(result, expected)
        assert (message in caplog.text) == (outcome == "warning")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (
            {"both": W.T},
            r"both: the target has float32\[3, 2\], but the checkpoint has f.*\[2, 3\]",
        ),
        ({"both": W.astype(BF16)}, "both: the target has bfloat16"),
        ({"both": 0.0}, "both: the target has a plain value"),
        ({"old": W}, r"checkpoint has a plain value \(int\)"),
        ({"old": ShardedObject(1)}, "the target has a ShardedObject"),
        ({"new": abstract(W)}, "new is in the target.* only its shape"),
        ({"new": fused(abstract(noise((1, 8))))}, "only its shape"),
        ({"both": abstract(W, sharding((8,), "x"))}, "a sharding that divides"),
    ],
)
def test_no_mode_excuses_a_leaf_that_does_not_fit(target, message, saved):
    with pytest.raises(jr.RefitError, match=message):
        jr.load_checkpoint(saved, target, strict="ignore_all")


def test_a_factory_keeps_the_parts_that_the_checkpoint_lacks(tmp_path):
    jr.save_checkpoint(tmp_path, {"k": np.full((1, 1), 5, np.float32)})
    loaded = jr.load_checkpoint(tmp_path, fused(jnp.ones((1, 8))), strict="ignore_all")
    assert loaded.tolist() == [[1, 1, 1, 1, 1, 1, 5, 1]]
    with pytest.raises(jr.RefitError, match="strict: expected one of"):
        jr.load_checkpoint(tmp_path, strict="lenient")
