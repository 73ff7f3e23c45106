"""What a publish reports: its stages, why it went whole, and its NaN and infinite elements."""

import gzip
import json
import logging

import jax
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.core.dtypes import DTYPES, host_words, itemsize_bits
from jaxrefit.core.finite import can_be_non_finite, non_finite_flags
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from tests.platforms import on_platform
from tests.sync.stores import STATES, contents, restore


def count(weights):
    with np.errstate(invalid="ignore"):
        return sum(int((~np.isfinite(np.asarray(x))).sum()) for x in weights.values())


@pytest.mark.parametrize("name", DTYPES)
def test_words_tell_the_elements_that_numpy_calls_not_finite(name):
    dtype = DTYPES[name]
    random = np.random.default_rng(0).integers(0, 2 ** min(itemsize_bits(dtype), 8), 2**18)
    values = random.astype(np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        expected = ~np.isfinite(values)
    assert can_be_non_finite(dtype) == expected.any()
    if expected.any():
        assert np.array_equal(non_finite_flags(host_words(values), dtype), expected)


@pytest.mark.parametrize("platform", ["cpu", "accelerator"])
def test_the_count_follows_deltas_whole_leaves_and_anchors(tmp_path, platform):
    rng = np.random.default_rng(0)
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices()[:4])
    host = {
        "master": np.ones((64, 64), np.float32),
        "complex": np.ones((64, 8), np.complex64),
        "integer": np.ones(64, np.int16),
    }
    with on_platform(platform), jr.Publisher(tmp_path, dtype="bfloat16", anchor_every=3) as pub:
        for step, share in enumerate([0.1, 0.02, 0.3, 0.95, 0.02, 0.02]):
            for leaf in (host["master"], host["complex"].real, host["complex"].imag):
                is_changed = rng.random(leaf.shape) < share
                values = rng.choice([np.nan, -np.inf, 3.4e38, step + 2, -step - 2], leaf.shape)
                leaf[is_changed] = values[is_changed]
            host["integer"][step] = -1
            weights = jax.device_put(host, jax.NamedSharding(mesh, jax.P("x")))
            publish = pub.publish if step % 2 else lambda x: pub.publish_async(x).result()
            report = publish(weights)
            expected = count(weights | {"master": weights["master"].astype("bfloat16")})
            assert report.non_finite == expected
            assert Chain(Store(tmp_path)).manifest(step).non_finite == expected


def test_a_rise_is_logged_also_after_a_restart_and_a_steady_count_is_not(tmp_path, caplog):
    weights = {"w": np.ones(64, np.float32), "mask": np.full(4, -np.inf, np.float32)}
    publisher = jr.Publisher(tmp_path)
    for _ in range(2):
        publisher.publish(weights)
        weights["w"][0] += 1
    assert not caplog.records
    for index, end in enumerate([publisher, jr.Publisher(tmp_path)]):
        weights["w"][index] = np.nan
        end.publish(weights)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert "Version 3 has 6 weights that are NaN or infinite, up from 5" in caplog.text


def test_a_report_says_why_a_version_went_whole(tmp_path):
    publisher = jr.Publisher(tmp_path)
    first = publisher.publish(STATES[0])
    snapshot = contents(tmp_path)
    second = publisher.publish(STATES[1])
    restore(tmp_path, snapshot)
    third = publisher.publish(STATES[2])
    assert "first" in first.anchor_reason and second.anchor_reason is None
    assert "the store no longer ends with the last version" in str(third)
    assert [report.metrics()["anchors"] for report in (first, second, third)] == [1, 0, 1]


def test_the_stages_of_both_sides_are_timed_and_named_in_the_profiler(tmp_path):
    publisher = jr.Publisher(tmp_path / "store")
    publisher.publish(STATES[0])
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True, profiler_options=options):
        published = publisher.publish_async(STATES[1]).result().metrics()
        subscriber = jr.Subscriber(tmp_path / "store")
        subscriber.pull(STATES[0])
    (file,) = tmp_path.rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    names = {event.get("name") for event in events}
    for call, metrics in [("publish", published), ("pull", subscriber.last_pull.metrics())]:
        stages = {x.removesuffix("_seconds"): n for x, n in metrics.items() if "_seconds" in x}
        assert len(stages) >= 4 and min(stages.values()) > 0
        assert sum(stages.values()) <= metrics["seconds"] + 1e-9
        assert {f"jaxrefit.{call}.{stage}" for stage in stages} <= names
        assert all(type(number) in (int, float) for number in metrics.values())
