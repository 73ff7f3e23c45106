"""A trainer and a server of several processes each. pod_worker.py has what each one checks."""

import numpy as np
import pytest
from flax import nnx

import jaxrefit as jr
from benchmarks.pod import launch
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from jaxrefit.store.parts import Download
from tests.support import abstract, assert_same_bits, on_device, sharding
from tests.sync import servers
from tests.sync.pod_worker import states, trained_states
from tests.sync.stores import STATES, requests, unnamed_parts


@pytest.mark.parametrize(("trainer", "server"), [("cpu", "accelerator"), ("accelerator", "cpu")])
def test_two_processes_feed_three_on_another_mesh_over_s3(trainer, server):
    run = states()
    with servers.s3() as s3:
        url = s3.place()
        with launch(
            "tests.sync.pod_worker", 2, 2, [trainer, "trainer", url, s3.options]
        ) as results:
            trainers = results()
        with launch("tests.sync.pod_worker", 3, 2, [server, "server", url, s3.options]) as results:
            assert results() == [{"version": 6, "digest": jr.digest(run[6])}] * 3
        alone, held = jr.Subscriber(url, storage_options=s3.options), abstract(run[0])
        for version, state in enumerate(run):
            held = alone.pull(held, version=version)
            assert_same_bits(held, state)
        assert not unnamed_parts(url, s3.options)
        chain = Chain(Store(f"{url}-compact", s3.options))
        delta = chain.manifest(1)
        tiles = Download(chain.store, delta.schema, 2**20).read(delta.parts)
        assert {tile.codec for tile in tiles} == {"compact"}

    assert {(x["digest"], x["wire"]) for x in trainers} == {
        (jr.digest(run[6]), trainers[0]["wire"])
    }
    anchors, deltas = np.array([x["uploads"] for x in trainers]).T
    assert anchors.sum() < 1.05 * (2 * 96 * 96 + 2 * 600) * 2  # Replicas went once.
    for sizes in (anchors, deltas):
        assert sizes / sizes.sum() == pytest.approx([0.5, 0.5], abs=0.05)


@pytest.mark.large
@pytest.mark.parametrize("platform", ["cpu", "accelerator"])
def test_one_job_holds_both_sides_with_every_kind_of_leaf_and_mesh(tmp_path, platform):
    with launch("tests.sync.pod_worker", 4, 3, [platform, "both", str(tmp_path)]) as results:
        assert len(results()) == 4


def test_a_process_passes_over_compact_tiles_that_only_another_holds(tmp_path):
    with jr.Publisher(tmp_path, codec="compact") as pub:
        for leaf, *_ in trained_states()[:2]:
            model = nnx.Dict(a=nnx.Param(on_device(leaf, sharding((2,), "x"))))
            model.b = model.a
            pub.publish(model)
    chain = Chain(Store(tmp_path))
    delta = chain.manifest(1)
    tiles = Download(chain.store, delta.schema, 2**20).read(delta.parts)
    assert [tile.codec for tile in tiles] == ["compact"] * 2
    job = ["cpu", "tiles_of_other_processes", str(tmp_path)]
    with launch("tests.sync.pod_worker", 2, 1, job) as results:
        assert results() == [{}, {}]


def test_a_process_reads_and_checks_only_the_tiles_that_touch_its_shards(tmp_path):
    jr.Publisher(tmp_path).publish(on_device(STATES[0]["embed"], sharding((4,), "x")))
    chain = Chain(Store(tmp_path))
    manifest = chain.manifest(0)
    needs = {0: frozenset([(range(24, 48), range(32))])}

    def read():
        return Download(chain.store, manifest.schema, 2**20, needs).read(manifest.parts)

    with requests() as seen:
        assert [tile.region.start for tile in read()] == [(16, 0), (32, 0)]
    assert [method for method, _ in seen] == ["read_range"] * 2

    (part,) = manifest.parts
    data, refused = (tmp_path / part.key).read_bytes(), []
    for n in range(0, len(data), 64):
        (tmp_path / part.key).write_bytes(data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :])
        try:
            read()
        except jr.RefitError:
            refused.append(n)
    wanted = range(part.head_size + 1024, part.head_size + 3072)
    assert refused == [n for n in range(0, len(data), 64) if n < part.head_size or n in wanted]


@pytest.mark.parametrize("seconds", [0, -1, None, float("inf"), "1"])
def test_peer_timeout_is_seconds(tmp_path, seconds):
    for end in (jr.Publisher, jr.Subscriber):
        with pytest.raises(jr.RefitError, match="peer_timeout: expected seconds"):
            end(tmp_path, peer_timeout=seconds)
