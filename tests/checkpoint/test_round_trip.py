import asyncio
import collections
import dataclasses
import json
import shutil
import struct

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, make_single_device_sharding

import jaxrefit as jr
from jaxrefit.arrays.sharding import jax_holds
from jaxrefit.checkpoint import saving
from jaxrefit.core.dtypes import DTYPES
from tests.checkpoint.states import assert_same_state
from tests.support import Tied, abstract, assert_same_bits, noise, on_device, sharding


def round_trip(directory, state, target=None, **options):
    jr.save_checkpoint(directory / "c", state, overwrite=True)
    return jr.load_checkpoint(directory / "c", target, **options)


@pytest.fixture(scope="module", params=[0, 2**20], ids=["shards apart", "shards joined"])
def on_eight(request, tmp_path_factory):
    state = {name: noise((8, 24), dtype) for name, dtype in DTYPES.items() if jax_holds(dtype)}
    state = on_device(state, sharding((8,), "x"))
    state["keys"] = jax.device_put(jax.random.split(jax.random.key(0), (8, 8)), sharding((8,), "x"))
    state["empty"] = jax.device_put(np.zeros((8, 0), jnp.bfloat16), sharding((8,), "x"))
    state["replicated"] = jax.device_put(noise((8, 8)), sharding((8,)))
    path = tmp_path_factory.mktemp("eight")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "_SMALL_SHARD_BYTES", request.param)
        jr.save_checkpoint(path, state)
    return path, state


@pytest.mark.parametrize(
    "placement",
    [
        sharding((4, 2), "x", "y"),
        sharding((4, 2), None, "y", axis_type=AxisType.Auto, reverse=True),
        sharding((2,), None, "x"),
        make_single_device_sharding(jax.devices()[3]),
        None,
    ],
    ids=["4x2", "4x2 auto", "2", "1", "uncommitted"],
)
def test_every_dtype_saved_on_eight_devices_loads_on_any_mesh(placement, on_eight):
    path, state = on_eight
    with jax.set_mesh(sharding((8,)).mesh):
        loaded = jr.load_checkpoint(path, abstract(state, placement))
    for name, array in loaded.items():
        assert array.sharding == placement if placement else not array.committed, name
    assert_same_state(loaded, state)


def test_an_array_in_pinned_host_memory_saves_and_loads_there(tmp_path):
    placement = sharding((2,), "x").with_memory_kind("pinned_host")
    state = on_device(noise((4, 4)), placement)
    loaded = round_trip(tmp_path, state, state)
    assert loaded.sharding == placement
    assert_same_bits(np.asarray(loaded), noise((4, 4)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_plain_orbax_reads_the_directory(on_eight):
    from orbax.checkpoint import v1 as ocp

    path, state = on_eight
    stored = {name: state[name] for name in ("bfloat16", "int4", "replicated")}
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    with context:
        assert_same_bits(ocp.load(path, stored), stored)


def test_the_saved_structure_comes_back_without_a_target(tmp_path):
    nan = struct.unpack(">d", bytes.fromhex("7ff8000000000123"))[0]
    state = {
        "values": [
            None,
            True,
            3,
            2**70,
            -(2**9000),
            -0.0,
            nan,
            1j,
            "é\ud800",
            b"\0",
            np.float32(2),
        ],
        "empties": ({}, [], (), np.zeros((0, 3), np.int8), jnp.zeros((2, 0))),
        "numbers": {0: np.arange(3), 7: noise((3, 2), np.complex128).T, -1: np.array(2.5)},
        "a.b": noise((2,)),
        "a": {"b": noise((2,), seed=1), "": noise((1,)), "%2F/..~": noise((1,), DTYPES["uint4"])},
        '"a': {'b"': jnp.arange(2)},
        "<root>": {("t", 1): jax.random.key(3, impl="rbg")},
    }
    loaded = round_trip(tmp_path, state)
    assert_same_state(loaded, state)
    assert list(loaded) == list(state)
    assert isinstance(loaded["a.b"], np.ndarray) and isinstance(loaded['"a']['b"'], jax.Array)
    assert loaded["a.b"].flags.writeable
    assert_same_state(jr.load_checkpoint(tmp_path / "c", state), state)


@pytest.mark.parametrize("state", [{}, None, 5, {"step": 1}, np.arange(3), [np.zeros(0)]], ids=str)
def test_a_state_needs_no_dict_and_no_array(state, tmp_path):
    assert_same_state(round_trip(tmp_path, state), state)


def test_other_nodes_come_back_as_dicts_or_as_the_targets(tmp_path):
    point = collections.namedtuple("point", "x y")
    boxed = flax.linen.Partitioned(jnp.ones(2), names=("x",))
    state = [point(jnp.ones(1), None), collections.OrderedDict(a=1), flax.core.freeze({"k": boxed})]
    plain = [{"x": jnp.ones(1), "y": None}, {"a": 1}, {"k": jnp.ones(2)}]
    assert_same_state(round_trip(tmp_path, state), plain)
    assert_same_state(jr.load_checkpoint(tmp_path / "c", state), state)


@pytest.mark.parametrize("place", [np.asarray, jax.device_put], ids=["numpy", "jax"])
def test_arrays_with_stray_bits_in_their_bytes_load(place, tmp_path):
    every_byte = np.arange(256, dtype=np.uint8)
    state = {name: every_byte.view(DTYPES[name]) for name in ("bool", "int4", "uint2")}
    loaded = round_trip(tmp_path, jax.tree.map(place, state))
    for name, values in state.items():
        assert loaded[name].tolist() == values.tolist()


def test_a_save_works_inside_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        return round_trip(tmp_path, on_device(noise((4,))))

    assert_same_bits(asyncio.run(cell()), noise((4,)))


def test_a_weak_type_stays_weak(tmp_path):
    state = {"rate": jnp.asarray(0.5), "strong": jnp.float32(0.5)}
    loaded = round_trip(tmp_path, state, abstract(state, sharding((2,))))
    assert [(loaded[name] * jnp.bfloat16(1)).dtype for name in state] == ["bfloat16", "float32"]


def test_a_step_counter_may_be_a_number_on_one_side_and_an_array_on_the_other(tmp_path):
    fresh = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.adam(0.1))
    stepped = jax.jit(lambda state: state.apply_gradients(grads=state.params))(fresh)
    assert_same_state(round_trip(tmp_path, stepped, fresh), stepped)
    assert_same_state(round_trip(tmp_path, fresh, jax.eval_shape(lambda: fresh)), fresh)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(8, 8, rngs=rngs, kernel_metadata={"out_sharding": ("x", None)})
        self.again = self.linear
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.table = nnx.Variable(jnp.arange(8.0))

    def __call__(self, x):
        return self.again(self.dropout(self.norm(self.linear(x)))) * self.table[...]


def test_a_module_and_its_optimizer_resume_with_the_same_bits(tmp_path):
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))

    def start():
        model = Net(nnx.Rngs(0))
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    @nnx.jit
    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.eye(8)).var())(model))

    with jax.set_mesh(sharding((2,), axis_type=AxisType.Auto).mesh):
        state = start()
        train(**state)
        target = nnx.eval_shape(start)
        kernel = target["model"].linear.kernel
        if kernel.get_value().sharding is None:  # Flax 0.12.4 gives none on Auto axes.
            kernel.set_value(kernel.get_value().update(sharding=jax.P("x", None)))
        loaded = round_trip(tmp_path, state, target)
        assert isinstance(target["model"].table.get_value(), jax.ShapeDtypeStruct)
        assert loaded["model"].again is loaded["model"].linear
        assert loaded["model"].linear.kernel[...].sharding.spec == jax.P("x", None)
        assert_same_state(nnx.state(loaded), nnx.state(state))
        train(**state)
        train(**loaded)
    assert_same_state(nnx.state(loaded), nnx.state(state))


def test_a_module_its_state_and_a_dict_read_each_other(tmp_path):
    model, other = Tied(1), Tied()
    model.bare, other.bare = jnp.ones(2), jnp.zeros(2)
    pure = nnx.to_pure_dict(nnx.state(model))
    assert_same_state(round_trip(tmp_path, model), pure)
    assert_same_state(jr.load_checkpoint(tmp_path / "c", nnx.state(other)), nnx.state(model))
    assert_same_state(nnx.state(round_trip(tmp_path, pure, other)), nnx.state(model))


def test_ties_are_stored_once_and_load_under_any_path(tmp_path):
    def pair(seed):
        first, second = Tied(seed), Tied(seed + 1)
        second.layers = first.layers
        return {"policy": first, "value": second, "same": first}

    state = pair(1)
    loaded = round_trip(tmp_path, state, pair(5))
    assert loaded["policy"] is loaded["same"] and loaded["value"].layers is loaded["same"].layers
    assert_same_state(nnx.state(loaded), nnx.state(state))
    assert len(jr.checkpoint.list_checkpoint(tmp_path / "c").arrays) == 10
    plain = {name: nnx.to_pure_dict(nnx.state(module)) for name, module in state.items()}
    assert_same_state(jr.load_checkpoint(tmp_path / "c"), plain)

    table = state["value"].embed[...]
    untied = {"value": {"embed": table, "head": table}}
    loaded = jr.load_checkpoint(tmp_path / "c", untied, strict="raise_unexpected")
    assert_same_state(loaded, untied)
    assert len({x.unsafe_buffer_pointer() for x in loaded["value"].values()}) == 2
    with pytest.raises(jr.RefitError, match="embed and head: tied in the target, but differ"):
        round_trip(tmp_path, plain["value"] | {"head": table * 2}, Tied())


def test_the_listing_reads_no_array(tmp_path):
    state = {"model": Tied(), "step": 3, "at": jr.checkpoint.ShardedObject(1), "n": 2**20000}
    jr.save_checkpoint(tmp_path, state)
    assert jr.checkpoint.verify_checkpoint(tmp_path) == jr.checkpoint.list_checkpoint(tmp_path)
    shutil.rmtree(tmp_path / "state")
    contents = jr.checkpoint.list_checkpoint(tmp_path)
    listing = json.loads(json.dumps(dataclasses.asdict(contents)))
    assert listing["values"] == {"step": "3", "n": "an int of 20001 bits"}
    assert listing["objects"] == {"at": 1}
    assert listing["nbytes"] == 64 * 32 * 2 + 4 * (3 + 1 + 2 + 4 + 16)
    assert "model.embed = model.head bfloat16[64, 32] 4,096" in " ".join(str(contents).split())
    with pytest.raises(jr.RefitError, match="damaged"):
        jr.checkpoint.verify_checkpoint(tmp_path)


def test_loaded_replicas_can_be_donated(tmp_path):
    """A large array's replicas are given one piece of host memory, which the CPU backend keeps."""
    state = np.arange(2**19, dtype=np.int32).reshape(2, -1)
    loaded = round_trip(tmp_path, state, abstract(state, sharding((2, 2), "x")))
    assert_same_bits(jax.jit(lambda x: x + 1, donate_argnums=0)(loaded), state + 1)
