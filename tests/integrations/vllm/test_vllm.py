"""A JAX trainer publishes, and a real vLLM with no JAX holds its bits in every fused parameter.

Starting vLLM takes minutes, so the tests of a class share one server.
"""

import json
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrefit as jr
from tests.integrations.vllm import serving, trainer
from tests.integrations.vllm.layouts import Layout
from tests.integrations.vllm.serving import (
    BIN,
    ENVIRONMENT,
    Server,
    flip_a_bit,
    follow,
    following,
    parts,
    wait_until,
)
from tests.support import BF16, step

HEAD, EMBED, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"
LAST = 3


@pytest.fixture(scope="module")
def model():
    return trainer.download()


@pytest.fixture(scope="module")
def steps(model):
    return list(trainer.train(model, LAST))


@pytest.fixture(scope="module")
def published(steps, tmp_path_factory):
    """A store for each codec, in which version 0 is the checkpoint."""
    root = tmp_path_factory.mktemp("stores")
    for codec in ("fast", "compact"):
        with jr.Publisher(root / codec, codec=codec) as publisher:
            _, *deltas = [publisher.publish(jax.device_put(weights)) for weights in steps]
        assert all(x.changed and x.wire_bytes < x.dense_bytes / 10 for x in deltas)
    return root


@pytest.fixture
def store(published, tmp_path, request):
    """A copy with a URL of its own, so that a server takes it for a new store."""
    return Path(shutil.copytree(published / getattr(request, "param", "fast"), tmp_path / "store"))


def test_the_digest():
    subprocess.run([BIN / "python", Path(__file__).with_name("digest_checks.py")], check=True)


def test_the_server_has_no_jax():
    check = "from importlib.util import find_spec as f; assert f('vllm') and not f('jax')"
    subprocess.run([BIN / "python", "-c", check], check=True)


class ServerTests:
    """What holds at any tensor parallelism."""

    layout = Layout()

    @pytest.mark.parametrize("store", ["fast", "compact"], indirect=True)
    def test_each_version_arrives_with_no_anchor(self, server, store, steps):
        for file in parts(store, 0):
            file.unlink()
        for version, weights in enumerate(steps):
            assert f"serves version {version}" in follow(store, server, "--version", version)
            assert server.wrong_parameters(weights, self.layout) == []
            assert server.call("/weight_info") == {"weight_version": str(version)}
        assert server.wrong_parameters(steps[LAST - 1], self.layout)

    def test_the_hosts_hold_one_copy_between_them(self, server, store, steps):
        follow(store, server, "--version", 1)
        sizes = [
            (x.nbytes * self.layout.tensor if x.ndim == 1 else x.nbytes) for x in steps[0].values()
        ]
        assert sum(rank["host_bytes"] for rank in server.status()) == sum(sizes)

    def test_it_rolls_back_and_goes_on(self, server, store, steps):
        for version in (LAST, 1, 2):
            follow(store, server, "--version", version)
            assert server.wrong_parameters(steps[version], self.layout) == []

    @pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink])
    def test_a_damaged_version_is_refused_until_it_is_restored(
        self, server, store, published, steps, damage
    ):
        follow(store, server, "--version", 1)
        file = parts(store, 2)[0]
        damage(file)
        output = follow(store, server, "--version", 2, status=1)
        assert file.name in output and "goes on serving its old weights" in output
        assert server.wrong_parameters(steps[1], self.layout) == []
        shutil.copy(published / "fast" / "parts" / file.name, file)
        follow(store, server, "--version", 2)
        assert server.wrong_parameters(steps[2], self.layout) == []

    def test_an_update_that_was_left_half_way_is_completed(self, server, store, steps):
        follow(store, server, "--version", 1)
        for path in ("/pause?mode=keep", "/start_weight_update"):
            server.call(path, {})
        server.call("/update_weights", {"update_info": {"version": 2}})
        follow(store, server, "--version", 3)
        assert server.wrong_parameters(steps[3], self.layout) == []

    def test_weights_that_something_else_replaced_are_loaded_whole(self, server, store, steps):
        follow(store, server, "--version", 1)
        server.call("/weight_checker", {"action": "reset"})
        follow(store, server, "--version", 2)
        assert server.wrong_parameters(steps[2], self.layout) == []

    def test_a_patch_onto_replaced_weights_is_caught(self, server, store, steps):
        follow(store, server, "--version", 1)
        server.call("/weight_checker", {"action": "reset"})
        server.call("/start_weight_update", {})
        server.call("/update_weights", {"update_info": {"version": 2}})
        server.call("/finish_weight_update", {})
        assert server.wrong_parameters(steps[2], self.layout) == []


@pytest.fixture(scope="module")
def port():
    return serving.free_port()


class TestOneRank(ServerTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def server(model, port, tmp_path_factory):
        with Server(model, tmp_path_factory.mktemp("logs") / "vllm.log", port=port) as server:
            yield server

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda w: {"w": np.ones(3, BF16)}, "in the checkpoint, but not in the given weights"),
            (lambda w: w | {"value_head.weight": w[NORM]}, "value_head.weight: in the given"),
            (lambda w: w | {NORM: w[NORM][1:]}, "expected bfloat16[576], found bfloat16[575]"),
            (lambda w: w | {HEAD: step(w[EMBED], 1e-6)}, "the two differ"),
        ],
        ids=["another model", "an unknown name", "another shape", "an untied head"],
    )
    def test_a_store_that_does_not_fit_changes_nothing(
        self, server, store, steps, tmp_path, change, message
    ):
        follow(store, server, "--version", 1)
        with jr.Publisher(tmp_path / "other") as publisher:
            publisher.publish(change(steps[2]))
        assert message in follow(tmp_path / "other", server, status=1)
        assert server.wrong_parameters(steps[1]) == []

    def test_a_store_that_was_made_again_replaces_a_version_of_the_same_number(
        self, server, steps, tmp_path
    ):
        for weights in steps[1:3]:
            shutil.rmtree(tmp_path)
            with jr.Publisher(tmp_path) as publisher:
                publisher.publish(weights)
            follow(tmp_path, server)
            assert server.wrong_parameters(weights) == []

    def test_no_text_is_computed_from_an_old_prefix_cache(self, server, steps, tmp_path):
        prompt = " ".join(trainer.TEXTS * 3)
        values = {name: -x for name, x in steps[0].items() if "v_proj" in name}
        texts = []
        with jr.Publisher(tmp_path) as publisher:
            for weights in (steps[0], steps[0] | values):
                publisher.publish(weights)
                follow(tmp_path, server)
                (text, cached), (_, cached_next) = server.complete(prompt), server.complete(prompt)
                assert cached == 0 < cached_next
                texts.append(text)
        assert texts[0] != texts[1]


class TestTwoRanks(ServerTests):
    """Each rank is given a host name of its own, so the two verify their halves together."""

    layout = Layout(tensor=2)

    @pytest.fixture(scope="class")
    @staticmethod
    def server(model, port, tmp_path_factory):
        log = tmp_path_factory.mktemp("logs") / "vllm.log"
        hosts = {"RIG_HOST_FOR_EACH_RANK": "1"}
        with Server(model, log, *serving.TWO_RANKS, port=port, environment=hosts) as server:
            yield server


def test_a_running_follower_brings_back_a_restarted_server(model, steps, tmp_path):
    port, url = serving.free_port(), tmp_path / "store"

    def reaches(server, version):
        wait_until(lambda: server.call("/weight_info")["weight_version"] == str(version), 600)
        return server.wrong_parameters(steps[version + 1]) == []

    with jr.Publisher(url) as publisher, following(url, f"127.0.0.1:{port}"):
        with Server(model, tmp_path / "first.log", port=port) as server:
            for weights in steps[1:3]:  # The checkpoint is no version of this store.
                assert reaches(server, publisher.publish(weights).version)
        with Server(model, tmp_path / "second.log", port=port) as server:
            assert reaches(server, 1)
            assert reaches(server, publisher.publish(steps[3]).version)


@pytest.mark.parametrize("reload_mode", ["direct", "layerwise"])
def test_an_offline_model_with_float32_files_a_stored_head_and_a_frozen_layer(
    model, tmp_path, reload_mode
):
    sizes = {576: 64, 192: 64, 1536: 128, 49152: 256}
    config = json.loads((model / "config.json").read_text()) | {
        **{"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256, "head_dim": 32},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2},
    }
    rng = np.random.default_rng(0)
    files = {
        name: rng.normal(size=[sizes[n] for n in x.shape]).astype(np.float32)
        for name, x in jr.checkpoint.list_hf(model).items()
        if ".layers." not in name or int(name.split(".")[2]) < 2
    }
    jr.checkpoint.save_hf(tmp_path / "model", files | {HEAD: files[EMBED]}, config=config, tied={})
    start = {name: x.astype(BF16) for name, x in files.items()}
    trained = {name: x for name, x in start.items() if ".layers.0." not in name}
    versions = [trained, step(trained, seed=1), step(trained, seed=2)]
    with jr.Publisher(tmp_path / "store") as publisher:
        for weights in versions:
            publisher.publish(weights)

    script = Path(__file__).with_name("offline.py")
    done = subprocess.run(
        [BIN / "python", script, tmp_path / "model", tmp_path / "store"],
        env=ENVIRONMENT | {"VLLM_RELOAD_MODE": reload_mode},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    results = json.loads(done.stdout.partition("results:")[2].splitlines()[0])
    assert [(version, anchors) for version, _, anchors in results] == [(1, 0), (2, 0), (0, 1)]
    for version, checksums, _ in results:
        assert serving.wrong_parameters(checksums, start | versions[version]) == []
