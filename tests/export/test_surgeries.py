"""Refits between a trainer and a server that hold different kinds of layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from obstore.store import MemoryStore

import jaxrefit as jr
from tests.infra.zoo import arrays, linear, normal, spec_of, trained
from tests.support import BF16, abstract, assert_same_bits, sharding

KERNEL = normal(64, 32) / 50


def model_of(kernel, placement=None):
    model = nnx.Dict(proj=linear(kernel))
    model.proj.kernel.set_raw_value(jax.device_put(kernel, placement))
    return model


@pytest.mark.parametrize(
    ("method", "axis_type"),
    [("int8", AxisType.Explicit), ("int4", AxisType.Auto), ("fp8", AxisType.Explicit)],
)
def test_a_float_trainer_feeds_a_quantized_server_on_another_mesh(method, axis_type):
    options, store = {"method": method, "block_size": 32}, MemoryStore()
    export = jr.export.chain(jr.export.cast(BF16), jr.export.quantize(**options))
    publisher, subscriber = jr.Publisher(store, export=export), jr.Subscriber(store)
    shapes = abstract(model_of(KERNEL.astype(BF16)), sharding((2,), None, "x"))
    server = jr.quantize_linear_layers(shapes, **options)
    for kernel in (KERNEL, KERNEL + 2e-6 * normal(64, 32, seed=1)):
        report = publisher.publish(model_of(kernel, sharding((4,), "x", axis_type=axis_type)))
        subscriber.pull(server, donate=True)
        expected = jr.quantize_linear_layers(model_of(kernel.astype(BF16)), **options)
        assert_same_bits(arrays(server), arrays(expected))
    assert spec_of(server.proj.kernel.block32_scales) == (None, "x")
    assert report.kind == "delta" and report.changed < report.total / 20


def test_a_server_with_another_method_is_refused():
    store = MemoryStore()
    jr.Publisher(store).publish(jr.quantize_linear_layers(model_of(KERNEL), method="fp8"))
    with pytest.raises(jr.RefitError, match=r"fp8_codes.*renamed to proj\.kernel\.int8_codes"):
        jr.Subscriber(store).pull(jr.quantize_linear_layers(abstract(model_of(KERNEL))))


def test_a_lora_trainer_sends_its_adapters_alone():
    trainer = jr.apply_lora_to_layers(model_of(KERNEL), lora_rank=2)
    server, store = nnx.clone(trainer), MemoryStore()
    report = jr.Publisher(store, export=jr.export.adapters()).publish(trained(trainer))
    assert report.total == 2 * (64 + 32)
    server = jr.merge_lora_params(server, jr.Subscriber(store).pull(jr.split_lora_params(server)))
    assert_same_bits(arrays(server), arrays(trained(trainer)))


@pytest.mark.parametrize("part", [lambda m: nnx.state(m, nnx.LoRAParam), nnx.clone])
def test_a_server_whose_adapters_have_another_scale_is_refused_at_any_pull(part):
    trainer, server = (
        jr.apply_lora_to_layers(model_of(KERNEL), lora_rank=2, lora_alpha=alpha) for alpha in (4, 2)
    )
    store = MemoryStore()
    publisher = jr.Publisher(store)
    publisher.publish(part(trainer))
    subscriber = jr.Subscriber(store)
    for _ in range(2):
        with pytest.raises(jr.MismatchError, match=r"lora_b: .* trainer's scale, 2, found 1"):
            subscriber.pull(abstract(part(server)))
        assert jr.digest(subscriber.pull(part(trainer))) == jr.digest(part(trainer))
    publisher.publish(part(server))  # The trainer's alpha changes in mid-run.
    with pytest.raises(jr.MismatchError, match="trainer's scale, 1, found 2"):
        subscriber.pull(part(trainer))


@pytest.mark.parametrize("side", ["published", "server's"])
def test_adapters_that_carry_no_scale_are_named_once(caplog, side):
    model = jr.apply_lora_to_layers(model_of(KERNEL), lora_rank=2)
    plain, state = jr.split_lora_params(model), nnx.state(model, nnx.LoRAParam)
    publisher = jr.Publisher(store := MemoryStore())
    subscriber = jr.Subscriber(store)
    for _ in range(2):
        publisher.publish(plain if side == "published" else state)
        subscriber.pull(plain)
    (record,) = caplog.records
    assert f"The {side} adapters carry no scale" in record.message


@pytest.mark.parametrize("method", [None, "int8"])
def test_a_lora_trainer_feeds_a_server_without_adapters(method):
    trainer = trained(jr.apply_lora_to_layers(model_of(KERNEL, sharding((4,), "x")), lora_rank=2))
    steps = jr.export.fold_lora(), jr.export.cast("bfloat16"), jr.export.quantize(method=method)
    store = MemoryStore()
    jr.Publisher(store, export=jr.export.chain(*steps)).publish(trainer)
    server = jr.quantize_linear_layers(abstract(model_of(KERNEL.astype(BF16))), method=method)
    jr.Subscriber(store).pull(server)
    folded = np.asarray(jr.fold_lora(trainer).proj.kernel[...]).astype(BF16)
    assert_same_bits(
        arrays(server), arrays(jr.quantize_linear_layers(model_of(folded), method=method))
    )


@pytest.mark.parametrize("kind", [lambda model: model, lambda m: nnx.to_pure_dict(nnx.state(m))])
def test_narrowing_leaves_quantization_state_alone(kind):
    model = jr.apply_fp8_dot_general(jr.quantize_linear_layers(model_of(KERNEL)))
    model.gain = nnx.Param(jnp.ones(3))
    expected = nnx.clone(model)
    expected.gain = nnx.Param(jnp.ones(3, jnp.float8_e4m3fn))
    assert jr.digest(jr.export.cast("float8_e4m3fn")(kind(model))) == jr.digest(expected)
    store = MemoryStore()
    jr.Publisher(store, dtype="float8_e4m3fn").publish(kind(model))
    assert jr.digest(jr.Subscriber(store).pull(abstract(expected))) == jr.digest(expected)
    assert model.gain.dtype == np.float32


def test_a_cast_is_not_skipped_inside_a_chain():
    widen = jr.export.chain(jr.export.cast(BF16), lambda x: x.astype(np.float32) * 2)
    assert_same_bits(jax.jit(widen)(KERNEL), KERNEL.astype(BF16).astype(np.float32) * 2)


def test_bad_transforms_are_refused_when_they_are_made():
    for make, message in [
        (jr.export.chain, "expected one or more functions"),
        (lambda: jr.export.chain("int8"), "expected one or more functions"),
        (lambda: jr.export.cast("int8"), "expected a floating type"),
        (lambda: jr.export.cast(None), "expected a floating type"),
        (lambda: jr.export.quantize(method="int3"), "method: expected one of"),
        (lambda: jr.export.quantize(quantization_pattern="("), "expected a regular expression"),
    ]:
        with pytest.raises(jr.RefitError, match=message):
            make()
