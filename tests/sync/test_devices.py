"""What a refit owes to the program around it: layouts, guards, buffers and compile time."""

import jax
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jaxrefit as jr
from jaxrefit.delta import donation
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from jaxrefit.store.parts import Download
from tests.platforms import on_platform
from tests.support import (
    abstract,
    assert_same_bits,
    compilations,
    noise,
    on_device,
    sharding,
    step,
    trained,
)

ROWS, COLUMNS = sharding((8,), "x"), sharding((8,), None, "x")
DENSITIES = (0, 0.01, 1)  # The first is the anchor, and the last sends every leaf whole.


@pytest.fixture(params=["cpu", "accelerator"])
def kernels(request):
    with on_platform(request.param):
        yield request.param


@pytest.mark.parametrize("donate", [True, False])
def test_a_pull_keeps_each_leafs_memory_layout(tmp_path, kernels, donate):
    state = {"turned": noise((16, 64)), "plain": noise((16, 64), seed=1)}
    held = on_device(jax.tree.map(np.zeros_like, state), COLUMNS)
    held["turned"] = jax.device_put(held["turned"], Format(Layout((1, 0)), COLUMNS))
    publisher, subscriber = jr.Publisher(tmp_path), jr.Subscriber(tmp_path)
    for density in DENSITIES:
        publisher.publish(state := step(state, density))
        held = subscriber.pull(held, donate=donate)
        orders = {name: x.format.layout.major_to_minor for name, x in held.items()}
        assert orders == {"turned": (1, 0), "plain": (0, 1)}
        assert_same_bits(held, state)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_trainers_leaf_may_lie_in_column_major_order(tmp_path, kernels, dtype):
    state = trained((16, 64))[0]
    publisher, subscriber = jr.Publisher(tmp_path, dtype="bfloat16"), jr.HostSubscriber(tmp_path)
    for column in range(4):
        state[3, column] += 1
        turned = jax.device_put(on_device(state.astype(dtype), ROWS), Format(Layout((1, 0)), ROWS))
        assert publisher.publish({"w": turned}).changed == (1 if column else state.size)
        assert_same_bits(subscriber.pull(), {"w": state})


@pytest.mark.parametrize("codec", ["fast", "compact"])
def test_a_refit_works_under_the_callers_transfer_guard(tmp_path, kernels, codec):
    state = {"w": noise((16, 64))}
    publisher, subscriber = jr.Publisher(tmp_path, codec=codec), jr.Subscriber(tmp_path)
    held = abstract(state, COLUMNS)
    for density in DENSITIES:
        weights = on_device(state := step(state, density), ROWS)
        with jax.transfer_guard("disallow_explicit"):
            publisher.publish(weights)
            held = subscriber.pull(held, donate=True)
        assert_same_bits(held, state)


def test_a_runtime_that_hides_its_buffers_still_gets_safe_donation(tmp_path, monkeypatch):
    def hidden(array):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: unsafe_buffer_pointer")

    monkeypatch.setattr(donation, "_buffers", hidden)
    twin = noise((16, 64))
    old = {"a": twin, "b": twin, "alone": noise((16, 64), seed=1)}
    new = {name: step(x, 0.05, seed) for seed, (name, x) in enumerate(old.items())}
    given = on_device(old, COLUMNS)
    given["b"] = jax.device_put(given["a"], COLUMNS, may_alias=True)
    assert_same_bits(jr.apply_delta(given, jr.encode_delta(old, new), donate=True), new)
    assert given["alone"].is_deleted()


@pytest.mark.parametrize("baseline", ["device", "host"])
def test_nothing_compiles_after_warm_up(tmp_path, kernels, baseline):
    rows = 88 + 8 * (kernels == "cpu") + 16 * (baseline == "host")  # Each case starts cold.
    state = trained((rows, 64))[0]
    publisher = jr.Publisher(tmp_path / "store", dtype="bfloat16", baseline=baseline)
    subscriber = jr.Subscriber(tmp_path / "store")
    states = [state, state * 1, -state]
    states[1][::9, ::5] = 1
    masters = [on_device(x.astype(np.float32), ROWS) for x in states]
    held = on_device(np.zeros_like(state), COLUMNS)
    with compilations() as while_warming:
        publisher.warm_up(masters[0])
        subscriber.warm_up(held)
    assert while_warming
    assert (subscriber.latest(), held.is_deleted()) == (None, False)
    with compilations() as later:
        for weights in masters:
            publisher.publish(weights)
            held = subscriber.pull(held, donate=True)
    assert later == []
    assert_same_bits(held, states[-1])


@pytest.mark.parametrize("trainer", [ROWS, COLUMNS, sharding((1,))], ids=["rows", "columns", "one"])
def test_a_server_process_downloads_little_beyond_its_share(tmp_path, kernels, trainer):
    old = noise((4096, 2048))
    publisher = jr.Publisher(tmp_path)
    for state in (old, step(old, 0.04)):
        publisher.publish(on_device(state, trainer))
    chain = Chain(Store(tmp_path, None))
    schema = chain.manifest(0).schema

    def downloaded(version, box):
        needs = box and {0: frozenset([box])}
        with Download(chain.store, schema, 2**30, needs) as download:
            return sum(tile.size for tile in download.read(chain.manifest(version).parts))

    eighths = [(range(512, 1024), range(2048)), (range(4096), range(256, 512))]
    for version in (0, 1):
        for box in [*eighths, (range(2048), range(512, 1024))]:
            assert 0 < downloaded(version, box) <= 1.5 * downloaded(version, None) / 8


@pytest.mark.parametrize("codec", ["fast", "compact"])
def test_deltas_go_on_after_a_caller_frees_every_live_array(kernels, codec):
    old, new = trained((250, 131), rate=2e-5)
    of_other_tests = {id(array): array for array in jax.live_arrays()}
    for _ in range(2):
        data = jr.encode_delta(on_device(old), on_device(new), codec=codec)
        assert_same_bits(jr.apply_delta(on_device(old), data), new)
        for array in jax.live_arrays():
            if id(array) not in of_other_tests:
                array.delete()
