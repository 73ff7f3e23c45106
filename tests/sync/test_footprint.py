"""``estimate_memory``. benchmarks/memory.py compares it with measured peaks."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AbstractMesh

import jaxrefit as jr

LEAVES = 256
BF16_BYTES = LEAVES * 2 * 4096**2


def weights(mesh_shape, *spec, dtype=jnp.float32):
    sharding = jax.NamedSharding(AbstractMesh(mesh_shape, ("data", "model")), jax.P(*spec))
    return [jax.ShapeDtypeStruct((4096, 4096), dtype, sharding=sharding)] * LEAVES


def estimate(*arguments, **options):
    return jr.estimate_memory(*arguments, dtype="bfloat16", devices_per_host=8, **options)


def test_a_baseline_is_replicated_on_devices_and_held_once_on_hosts():
    replicated = weights((16, 4), "model")
    on_devices = estimate(replicated)
    on_hosts = estimate(replicated, baseline="host")
    assert on_devices.publisher_device == pytest.approx(BF16_BYTES / 4, rel=0.05)
    assert on_hosts.publisher_device < on_devices.publisher_device / 5
    assert on_hosts.publisher_host - on_devices.publisher_host == BF16_BYTES / 8


def test_a_server_has_its_own_mesh_and_pays_for_a_copy():
    sides = weights((16, 4), ("data", "model")), weights((1, 8), "model", dtype=jnp.bfloat16)
    share = BF16_BYTES / 8
    donating = estimate(*sides).subscriber_device
    assert share < donating <= 1.125 * share
    assert estimate(*sides, donate=False).subscriber_device == 2 * share
    assert estimate(*sides, has_transform=True).subscriber_device == donating + share


def test_an_export_of_an_abstract_module_counts_only_what_it_sends():
    def model():
        return jr.apply_lora_to_layers(nnx.Linear(8192, 8192, rngs=nnx.Rngs(0)), lora_rank=64)

    abstract = nnx.eval_shape(model)
    adapters = jr.estimate_memory(abstract, export=jr.export.adapters(), donate=False)
    assert adapters.subscriber_device == 2 * 4 * 2 * 8192 * 64
    assert "on each device" in str(adapters)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {}}, "at least one array"),
        ({"weights": {"w": 1.0}}, "w: expected an array"),
        ({"density": 5}, "density: expected a share"),
        ({"baseline": "disk"}, "baseline"),
        ({"devices_per_host": 0}, "devices_per_host"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.estimate_memory(**{"weights": weights((1, 1))} | options)
