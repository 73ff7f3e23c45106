"""copy_weights, against what a publish and a pull give."""

import gc
import signal
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrefit as jr
from jaxrefit import export as ex
from tests.support import (
    BF16,
    Tied,
    abstract,
    assert_same_bits,
    compilations,
    noise,
    on_device,
    sharding,
)

HOST = {"a": noise((8, 4)), "b": {"c": noise((4, 8), np.float32, 1)}}


def elsewhere(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()[4:]), ("t",)), P(*spec))


PLACES = {
    "numpy": lambda tree: jax.tree.map(np.copy, tree),
    "uncommitted": lambda tree: jax.tree.map(jnp.array, tree),
    "rows": lambda tree: on_device(tree, sharding((2, 2), "x")),
    "rows on more devices": lambda tree: on_device(tree, sharding((2, 4), "x")),
    "other devices": lambda tree: on_device(tree, elsewhere(None, "t")),
}


def placement(tree):
    return [(getattr(x, "sharding", 0), getattr(x, "committed", 0)) for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize("to", PLACES)
@pytest.mark.parametrize("start", PLACES)
def test_every_bit_arrives_and_outlives_the_source(start, to):
    source, served = PLACES[start](HOST), PLACES[to](jax.tree.map(np.zeros_like, HOST))
    expected = placement(served)
    with jax.transfer_guard("disallow_explicit"):
        served = jr.copy_weights(source, served, donate=True)
    assert placement(served) == expected
    if start == "numpy":
        jax.tree.map(lambda x: x.fill(1), source)
    else:  # As the trainer's next step does.
        jax.block_until_ready(
            jax.jit(lambda x: jax.tree.map(jnp.negative, x), donate_argnums=0)(source)
        )
    assert_same_bits(served, HOST)


def test_nan_payloads_survive_being_cut_up_for_other_devices():
    patterns = np.arange(256, dtype=np.uint8).reshape(16, 16).view(jnp.float8_e5m2)
    served = on_device(np.zeros_like(patterns), elsewhere(None, "t"))
    assert_same_bits(jr.copy_weights(on_device(patterns), served), patterns)


def test_the_result_is_that_of_a_publish_and_a_pull(tmp_path):
    trainer = on_device(
        {
            "l": {"q": noise((8, 2, 4), np.float32), "k": noise((8, 2, 4), np.float32, 1)},
            "e": noise((8, 4)),
        },
        sharding((2, 2), "x"),
    )
    export = ex.chain(
        ex.unstack("l", axis=1), ex.fuse(["*.q", "*.k"], "*.qk", axis=1), ex.tie("head", to="e")
    )
    server = abstract(jax.eval_shape(ex.chain(export, ex.cast(BF16)), trainer), elsewhere("t"))
    jr.Publisher(tmp_path, export=export, dtype=BF16).publish(trainer)
    copied = jr.copy_weights(trainer, server, export=export, dtype=BF16)
    assert_same_bits(copied, jr.Subscriber(tmp_path).pull(server))
    assert {x.sharding for x in jax.tree.leaves(copied)} == {elsewhere("t")}
    with compilations() as compiled:
        jr.copy_weights(trainer, copied, export=export, dtype=BF16, donate=True)
    assert not compiled


def test_layers_share_a_program_only_if_they_do_the_same():
    trainer = {name: jnp.full((3, 5), 1.0) for name in "abcd"}
    export = ex.chain(ex.apply(["a", "b"], lambda x: x * 2), ex.apply("c", lambda x: x * 3))
    with compilations() as compiled:
        served = jr.copy_weights(trainer, trainer, export=export)
    assert [float(served[name][0, 0]) for name in "abcd"] == [2, 2, 3, 1]
    assert len(compiled) == 2


def test_an_export_may_close_over_arrays_and_return_constants():
    bias = jnp.arange(3.0)
    export = lambda w: {"x": w["x"] + bias, "bias": bias, "zero": jnp.float32(0)}  # noqa: E731
    expected = {"x": bias + 1, "bias": bias, "zero": jnp.float32(0)}
    assert_same_bits(
        jr.copy_weights({"x": jnp.ones(3)}, abstract(expected), export=export), expected
    )


def test_an_export_is_not_kept_and_keeps_no_weights():
    source, export = on_device(HOST), ex.transpose("*")
    served = jr.copy_weights(source, jax.eval_shape(export, source), export=export)
    leaf, function = weakref.ref(source["a"]), weakref.ref(export)
    del source
    assert leaf() is None and served["a"].shape == (4, 8)
    del export
    gc.collect()
    assert function() is None


def test_a_module_is_updated_in_place_and_keeps_its_ties():
    trainer, server = Tied(), nnx.eval_shape(lambda: ex.cast(BF16)(Tied()))
    assert jr.copy_weights(trainer, server, dtype="bfloat16") is server
    assert server.head is server.embed
    assert jr.digest(server) == jr.digest(ex.cast(BF16)(trainer))
    with pytest.raises(jr.MismatchError, match="tied in the given weights, but separate in the"):
        jr.copy_weights(ex.rename({"*": "*"})(trainer), Tied())


def test_donation_frees_the_old_leaves_but_never_the_sources_memory():
    source = PLACES["rows"](HOST)
    shared = {"a": jax.device_put(source["a"], source["a"].sharding), "b": {"c": source["b"]["c"]}}
    first = jr.copy_weights(source, shared, donate=True)
    second = jr.copy_weights(source, first)
    assert not first["a"].is_deleted()
    third = jr.copy_weights(source, second, donate=True)
    assert second["a"].is_deleted() and second["b"]["c"].is_deleted()
    for tree in (source, first, third):
        assert_same_bits(tree, HOST)


def test_resharding_leaves_no_host_copy_in_the_source():
    source = on_device(noise((512, 512)), sharding((2, 2), "x"))
    served = abstract(source, elsewhere(None, "t"))
    tracemalloc.start()  # It sees NumPy's memory, and not that of JAX's buffers.
    try:
        jax.block_until_ready(jr.copy_weights(source, served))
        gc.collect()
        numpys = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        kept = tracemalloc.take_snapshot().filter_traces([numpys]).traces
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in kept) < source.nbytes


def test_a_servers_memory_layout_is_kept():
    columns = Format(Layout((1, 0)), elsewhere())
    served = jr.copy_weights(HOST["a"], jax.device_put(np.zeros_like(HOST["a"]), columns))
    assert served.format.layout.major_to_minor == (1, 0)
    assert_same_bits(served, HOST["a"])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"a": HOST["a"]}, {}, "b.c: in the given weights, but not in the source"),
        (HOST | {"d": HOST["a"]}, {}, "d: in the source, but not in the given weights"),
        (HOST, {"dtype": "bfloat16"}, r"b.c: expected bfloat16\[4, 8\], found float32"),
        (HOST, {"export": ex.transpose("a")}, r"a: expected bfloat16\[4, 8\], found"),
        (HOST, {"export": "hf"}, "export: expected a function"),
        (abstract(HOST), {}, "a: expected an array, found a ShapeDtypeStruct"),
    ],
)
def test_a_mismatch_is_named_and_leaves_the_server_untouched(source, options, message):
    served = on_device(HOST)
    with pytest.raises(jr.RefitError, match=message):
        jr.copy_weights(source, served, donate=True, **options)
    assert_same_bits(served, HOST)


@pytest.mark.parametrize(
    "part", [lambda model: model, lambda model: nnx.state(model, nnx.LoRAParam)]
)
def test_a_server_whose_adapters_have_another_scale_is_refused(part):
    def adapted(alpha, seed):
        model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
        rngs = nnx.Rngs(seed)
        return part(jr.apply_lora_to_layers(model, lora_rank=2, lora_alpha=alpha, rngs=rngs))

    trainer, server = adapted(4, 1), adapted(2, 2)
    before = jr.digest(server)
    with pytest.raises(jr.MismatchError, match="the trainer's scale, 2, found 1"):
        jr.copy_weights(trainer, server, donate=True)
    assert jr.digest(server) == before
    assert jr.digest(jr.copy_weights(trainer, adapted(4, 2))) == jr.digest(trainer)


def test_a_failure_after_a_donation_hands_over_what_can_be_repaired(monkeypatch):
    def out_of_memory(*arguments, **options):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    served = PLACES["other devices"](HOST)
    with monkeypatch.context() as patch, pytest.raises(jr.PartialWriteError) as caught:
        patch.setattr(jax, "device_put", out_of_memory)
        jr.copy_weights(HOST, served, donate=True)
    repaired = jr.copy_weights(HOST, caught.value.weights)
    assert_same_bits(repaired, HOST)
    assert repaired["a"].sharding == elsewhere(None, "t")


def test_ctrl_c_waits_for_the_copy_and_hands_over_its_result(monkeypatch):
    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        return device_put(*arguments, **options)

    served, device_put = PLACES["other devices"](jax.tree.map(np.zeros_like, HOST)), jax.device_put
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored.
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
            patch.setattr(jax, "device_put", interrupted)
            jr.copy_weights(HOST, served, donate=True)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same_bits(caught.value.weights, HOST)


@pytest.mark.oracle
def test_an_equinox_module_is_refused_with_advice_that_works(tmp_path):
    import equinox as eqx

    trainer, server = (eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(seed)) for seed in (0, 1))
    for call in (
        jr.Publisher(tmp_path).publish,
        lambda model: jr.copy_weights(model, server),
        ex.transpose("*"),
        ex.conform,
    ):
        with pytest.raises(jr.InputError, match=r"activation.*eqx.filter\(model, eqx.is_array\)"):
            call(trainer)
    arrays = jr.copy_weights(eqx.filter(trainer, eqx.is_array), eqx.filter(server, eqx.is_array))
    assert_same_bits(eqx.combine(arrays, server)(jnp.ones(4)), trainer(jnp.ones(4)))
