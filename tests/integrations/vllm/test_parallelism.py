"""Every rank of every engine holds the trainer's bits, whatever befalls the server."""

import itertools
import json

import numpy as np
import pytest

from tests.integrations.vllm import tiny
from tests.integrations.vllm.layouts import Layout
from tests.integrations.vllm.serving import Server, flip_a_bit, follow, following, parts, wait_until
from tests.support import BF16

NORM = "model.norm.weight"
SERVERS = {
    "dense-tensor": (tiny.DENSE, Layout(tensor=2)),
    "dense-data": (tiny.DENSE, Layout(data=2)),
    "moe-tensor": (tiny.MOE, Layout(tensor=2)),
    "moe-expert": (tiny.MOE, Layout(tensor=2, by_expert=True)),
    "moe-data": (tiny.MOE, Layout(data=2, by_expert=True)),
}


class Deployment:
    def __init__(self, root, config, layout):
        self.layout = layout
        self.checkpoint = tiny.save(root / "model", config)
        self._root = root
        self._starts = itertools.count()

    def start(self, *options):
        log = self._root / f"vllm-{next(self._starts)}.log"
        self.server = Server(
            self._root / "model", log, *tiny.OPTIONS, *self.layout.options, *options
        )
        self.server.__enter__()

    def wrong(self, weights):
        return self.server.wrong_parameters(weights, self.layout)


@pytest.fixture(scope="module", params=SERVERS)
def deployment(request, tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp(request.param), *SERVERS[request.param])
    deployment.start()
    deployment.wrong_at_start = deployment.wrong(deployment.checkpoint)
    yield deployment
    deployment.server.stop()


@pytest.fixture
def run(deployment, tmp_path):
    """A store of two versions, of which the server has the second."""
    run = tiny.Run(tmp_path / "store", deployment.checkpoint)
    run.publish()
    follow(run.url, deployment.server)
    assert deployment.wrong(run.versions[1]) == []
    return run


def test_naming_the_backend_changes_no_parameter(deployment):
    assert deployment.wrong_at_start == []


def test_the_host_holds_one_copy(deployment, run):
    ranks = deployment.server.status()
    assert len(ranks) == 2
    assert sum(x["host_bytes"] for x in ranks) == sum(x.nbytes for x in run.versions[0].values())


def test_only_changed_words_and_repacked_experts_are_written(deployment, run):
    run.publish()
    follow(run.url, deployment.server)
    experts = sum(x.nbytes for name, x in run.versions[0].items() if ".experts." in name)
    others = sum(x.nbytes for x in run.versions[0].values()) - experts
    written = sum(rank["written_bytes"] for rank in deployment.server.status())
    assert experts < written < experts + others / 30


def test_a_failed_download_changes_no_rank(deployment, run):
    file = parts(run.url, run.publish())[0]
    sound = file.read_bytes()
    flip_a_bit(file)
    assert file.name in follow(run.url, deployment.server, status=1)
    assert deployment.wrong(run.versions[1]) == []

    file.write_bytes(sound)
    follow(run.url, deployment.server)
    assert deployment.wrong(run.versions[2]) == []
    assert deployment.wrong(run.versions[1])
    answer = tiny.generate(deployment.server, return_weight_versions=True)
    assert [x["version"] for x in answer["choices"][0]["weight_versions"]] == ["2"]


def test_a_version_that_does_not_fit_changes_no_rank(deployment, run, tmp_path):
    other = tiny.Run(tmp_path / "other", run.versions[0] | {NORM: np.ones(3, BF16)})
    assert "found bfloat16[3]" in follow(other.url, deployment.server, status=1)
    assert deployment.wrong(run.versions[1]) == []


def test_discarded_weights_are_loaded_again_with_no_new_version(deployment, run):
    deployment.server.call("/weight_checker", {"action": "reset"})
    assert deployment.wrong(run.versions[1])
    assert "staged in" in follow(run.url, deployment.server)
    assert deployment.wrong(run.versions[1]) == []


def test_a_version_with_nan_is_held_back(deployment, run):
    run.publish(run.versions[1] | {NORM: np.full(tiny.WIDTH, np.nan, BF16)})
    assert "256 NaN or infinite" in follow(run.url, deployment.server, status=1)
    assert deployment.wrong(run.versions[1]) == []


def test_a_sleeping_server_is_left_alone_until_it_wakes(deployment, run):
    server = deployment.server
    server.call("/sleep?level=1", {})
    run.publish()
    assert "asleep" in follow(run.url, server, status=1, paused=True)
    with pytest.raises(OSError, match="500") as refusal:
        server.call("/start_weight_update", {})
    refusal.value.close()
    assert deployment.wrong(run.versions[1]) == []
    with following(run.url, server.address):
        server.call("/wake_up", {})
        wait_until(lambda: server.call("/weight_info")["weight_version"] == "2", 300)
    assert deployment.wrong(run.versions[2]) == []


def test_weights_that_wake_first_are_restored_before_any_request(deployment, run):
    server = deployment.server
    server.call("/sleep?level=2", {})
    server.call("/weight_checker", {"action": "reset"})  # On CPU, a sleep discards nothing.
    server.call("/wake_up?tags=weights", {})
    follow(run.url, server, paused=True)
    server.call("/wake_up?tags=kv_cache", {})
    assert deployment.wrong(run.versions[1]) == []
    assert server.call("/is_paused") == {"is_paused": False}


def test_a_restarted_server_starts_from_the_newest_sound_version(deployment, run):
    run.publish()
    run.publish(run.versions[2] | {NORM: np.full(tiny.WIDTH, np.inf, BF16)})
    deployment.server.stop()
    deployment.start("--additional-config", json.dumps({"jaxrefit": {"url": str(run.url)}}))
    assert deployment.wrong(run.versions[2]) == []

    assert "already serves version 2" in follow(run.url, deployment.server, "--version", 2)
    assert deployment.server.call("/weight_info") == {"weight_version": "2"}
    run.publish(tiny.moved(run.versions[2], 9))
    follow(run.url, deployment.server)
    assert deployment.wrong(run.versions[4]) == []
