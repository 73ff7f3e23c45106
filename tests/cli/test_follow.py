"""``jaxrefit follow`` against a mock of vLLM's routes. ``make test-vllm`` uses the real server."""

import json
import shutil
import socket
import threading
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxrefit as jr
from jaxrefit.cli import main
from jaxrefit.cli.follow_output import Metrics, Output, ServerLog
from jaxrefit.integrations.vllm.rollout import Update
from jaxrefit.integrations.vllm.routes import Routes
from tests.cli.mock_vllm import fleet, serving


def publish(url, *values):
    with jr.Publisher(url) as publisher:
        for value in values:
            publisher.publish({"w": np.full(4, value, np.float32)})
    return url


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("store"), 0, 1)


@pytest.fixture
def follow(store, capsys):
    def follow(*arguments, status=0, url=store):
        words = [getattr(x, "address", x) for x in arguments]
        assert main(["follow", str(url), "--once", "--server", *words]) == status
        return "".join(capsys.readouterr())

    return follow


def test_a_server_stages_before_it_pauses_and_is_then_left_alone(follow, store):
    with serving() as server:
        assert "serves version 1: staged in" in follow(f"{server.address}/v1/", "--frozen=v.*")
        assert " ".join(server.steps) == (
            "init_weight_transfer_engine jaxrefit_stage jaxrefit_hold pause start_weight_update "
            "update_weights finish_weight_update resume jaxrefit_release"
        )
        assert (server.source["url"], server.source["frozen"]) == (str(store), ["v.*"])
        assert "already serves version 1" in follow(server.address.removeprefix("http://"))
        assert server.steps.count("pause") == 1
        follow(server, "--version=0")
        assert server.versions == {0}


@pytest.mark.parametrize(
    ("failures", "status", "paused", "words"),
    [
        ({"jaxrefit_stage": 1}, 1, False, "damaged.\nIt goes on serving its old weights"),
        ({"start_weight_update": 2}, 1, False, "broke\nIt goes on serving its old weights"),
        ({"update_weights": 1}, 0, False, "serves version 1"),
        ({"update_weights": 2}, 1, True, "no whole weights, so it stays paused"),
        ({"resume": 1}, 1, True, "resume broke"),
        ({"jaxrefit_status": 1}, 1, False, "VLLM_SERVER_DEV_MODE=1"),
    ],
)
def test_a_failure_leaves_whole_weights_or_a_paused_server(follow, failures, status, paused, words):
    with serving(**failures) as server:
        assert words in follow(server, status=status)
        assert server.paused == paused
        assert ("jaxrefit_stage" in failures) <= ("pause" not in server.steps)
        server.failures.clear()
        follow(server)
        assert (server.paused, server.versions) == (False, {1})


def test_every_rank_must_confirm_the_version(follow):
    with serving() as server:
        server.before = lambda step: server.ranks[1].update(version=None)
        assert "the ranks [1] do not hold that version" in follow(server, status=1)
    with serving() as server:
        server.world_size = 4
        assert "has 4 ranks, and answers for 2" in follow(server, status=1)
        assert server.steps == []


def test_discarded_weights_are_loaded_again(follow):
    with serving() as server:
        follow(server)
        server.is_discarded = True
        server.failures["jaxrefit_stage"] = 1
        assert "do not trust what it generates" in follow(server, status=1)
        assert "staged in" in follow(server)
        assert server.versions == {1}


@pytest.mark.parametrize("when", ["jaxrefit_status", "jaxrefit_stage"])
@pytest.mark.parametrize("tags", [[], ["kv_cache", "weights"]])
def test_a_server_that_sleeps_or_that_another_paused_is_left_so(follow, when, tags):
    with serving() as server:

        def fall_asleep(step):
            if step == when:
                server.paused = True
                server.set(asleep=tags)

        server.before = fall_asleep
        assert "left alone" in follow(server, status=1)
        assert not {"pause", "update_weights", "resume"} & set(server.steps)


def test_a_server_whose_weights_alone_are_awake_is_updated_and_not_resumed(follow):
    with serving() as server:
        server.paused = True
        server.set(asleep=["kv_cache"])
        follow(server)
        assert (server.paused, server.versions) == (True, {1})


@pytest.mark.parametrize(
    ("count", "options", "most"), [(2, [], 1), (5, [], 2), (4, ["--max-paused=1"], 1)]
)
def test_one_server_goes_first_and_few_are_paused_at_once(follow, count, options, most):
    with fleet(count) as servers:
        paused = []  # At each load, how many servers are paused.
        for server in servers:
            server.before = lambda step: (
                step == "finish_weight_update" and paused.append(sum(x.paused for x in servers))
            )
        follow(*servers, *options)
        assert len(paused) == count and paused[0] == 1 and max(paused) <= most
        assert all(server.versions == {1} for server in servers)


@pytest.mark.parametrize("step", ["start_weight_update", "update_weights"])
def test_if_the_first_server_fails_the_rest_stay_as_they_are(follow, step):
    with fleet(4, **{step: 2}) as servers:
        assert follow(*servers, status=1).count("tried that version first and failed") == 3
        assert sum("pause" in server.steps for server in servers) == 1


def test_a_server_that_was_left_paused_counts_against_the_limit(follow):
    with serving(update_weights=2) as broken, serving() as healthy:
        follow(broken, "--version=0", status=1)
        broken.failures["jaxrefit_stage"] = 1
        is_seen = threading.Event()
        broken.before = lambda step: step == "jaxrefit_stage" and is_seen.set()
        healthy.before = lambda step: is_seen.wait(30)
        assert "a failure left" in follow(broken, healthy, status=1)
        assert "pause" not in healthy.steps


def test_a_server_that_cannot_stage_does_not_hold_up_the_others(follow):
    with serving(jaxrefit_stage=1) as server, serving() as healthy:
        follow(server, healthy, status=1)
        assert healthy.versions == {1}


def test_a_version_with_more_non_finite_weights_is_held_back(follow, tmp_path):
    url = publish(tmp_path, 0, 1, np.nan, np.inf)
    with serving() as server:
        output = follow(server, url=url, status=1)
        assert "not given version 3, which has 4 NaN or infinite weights" in output
        assert server.versions == {1}
        follow(server, "--version=2", url=url)
        assert server.versions == {2}
        follow(server, url=url)  # Now it has as many itself.
        assert server.versions == {3}


def test_a_version_is_known_by_more_than_its_number(follow, store, tmp_path):
    url = tmp_path / "store"
    with serving() as server:
        for value, own_store, status in [(5, None, 0), (6, None, 0), (7, store, 1)]:
            shutil.rmtree(url, ignore_errors=True)
            server.own_store = own_store
            output = follow(server, url=publish(url, value), status=status)
        assert server.steps.count("update_weights") == 2
    assert "the same store on both hosts" in output


def test_servers_on_the_loopback_of_two_hosts_have_two_names(follow, monkeypatch):
    with serving() as server:
        for host in ("a", "b"):
            monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
            follow(server, "--relay=redis://127.0.0.1:1")
            assert server.source["name"] == f"{host}/127.0.0.1:{server.server_port}"
    assert Routes("gpu-7:8000", 1).name == "http://gpu-7:8000"


def test_json_lines(follow):
    with serving() as server, serving(jaxrefit_stage=1) as broken:
        lines = follow(server, broken, "--json", "--version=0", status=1).splitlines()
    events = {event["event"]: event for event in map(json.loads, lines)}
    assert [events["updated"][key] for key in ("version", "lag", "bytes")] == [0, 1, 100]
    assert events["updated"]["pause_seconds"] > 0 < events["updated"]["stage_seconds"]
    assert events["error"]["version"] is None and "damaged" in events["error"]["message"]


def test_metrics(follow):
    pytest.importorskip("prometheus_client")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "cannot listen" in follow("127.0.0.1:1", f"--metrics={port}", status=2)
    metrics = Metrics("127.0.0.1", port)
    try:
        log = ServerLog(Output(False, metrics), Routes("gpu:1", 1))
        log.newest = 9
        for version in (6, 7):
            log.updated(version, Update(100, 2.0, 0.25))
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            text = response.read().decode()
    finally:
        metrics.close()
    expected = {"version": 7, "lag_versions": 2, "bytes_total": 200, "failures_total": 0}
    expected |= {"staging_seconds_total": 4, "paused_seconds_total": 0.5}
    for name, value in expected.items():
        assert f'jaxrefit_server_{name}{{server="http://gpu:1"}} {float(value)}\n' in text


def test_adapters_are_swapped_with_no_pause_and_their_files_outlive_requests(follow, tmp_path):
    url = tmp_path / "store"
    with jr.Publisher(url) as publisher:
        for value in (0, 1, 2, np.nan):
            a = np.full((2, 8), value, np.float32)
            publisher.publish({"q_proj": {"lora_A": {"weight": a}, "lora_B": {"weight": a.T}}})
    options = ["--adapter=policy", f"--adapter-dir={tmp_path / 'files'}", "--lora-alpha=4"]

    def written():
        return sorted(x.name[0] for x in (tmp_path / "files").glob("*/policy/*"))

    with serving() as server:
        assert "--lora-alpha" in follow(server, *options[:2], "--version=0", url=url, status=1)
        server.oldest_request_seconds = 1000
        for version in (0, 1):
            follow(server, *options, f"--version={version}", url=url)
        assert "not given version 3" in follow(server, *options, url=url, status=1)
        assert list(server.adapters) == ["policy@1", "policy@2"]
        tensors = load_file(Path(server.adapters["policy@2"]) / "adapter_model.safetensors")
        assert tensors["base_model.model.q_proj.lora_B.weight"].tolist() == [[2, 2]] * 8

        follow(server, *options, "--version=1", url=url)
        assert list(server.adapters) == ["policy@2", "policy@1"]
        assert written() == ["0", "1", "2"]
        server.oldest_request_seconds = 0
        assert "already serves" in follow(server, *options, "--version=1", url=url)
        assert written() == ["1", "2"]
        assert "pause" not in server.steps

        server.oldest_request_seconds = None
        assert "--middleware" in follow(server, *options, url=url, status=1)


def test_a_server_that_is_down_and_a_wrong_call_are_told_apart(follow, tmp_path):
    with serving() as server:
        assert "Nothing has been published" in follow(server, url=tmp_path, status=2)
    assert "gave no answer" in follow(server, status=1)
    assert "each address once" in follow(server, server, status=2)
    assert "expected an address" in follow("file:///tmp", status=2)
    assert "at least 1" in follow(server, "--max-paused=0", status=2)
    assert "--adapter: expected" in follow(server, "--adapter=..", status=2)
