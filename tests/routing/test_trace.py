import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit import routing
from tests.routing import runs
from tests.routing.runs import KEYS, batch, records, sound_routes

GOLDEN = Path(__file__).parents[1] / "golden" / "trace-1"


@pytest.fixture(autouse=True)
def tracing(monkeypatch, tmp_path):
    runs.switch_on(monkeypatch, tmp_path)


def assign(routes, **options):
    routing.trace_router_replay_assignment(
        layer_number=1, payload_idx=0, replay_tensor=routes, **options
    )


def test_a_run_still_writes_the_golden_trace_which_still_passes(tmp_path):
    runs.run_context_parallel()
    for new, old in zip(records(tmp_path), records(GOLDEN), strict=True):
        fields = old.keys() - {"time", "host", "pid"}
        assert {name: new[name] for name in fields} == {name: old[name] for name in fields}
    report = routing.check_trace(GOLDEN, require_forward_verify=True, require_cp_identity=True)
    assert report.passed and not report.warnings


def test_a_record_is_as_the_manual_describes_it(tmp_path):
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    rows = [[3, 0], [-1, -1], [0, 1]]
    routes = np.array([*rows, [9, 9]], np.int8)[None, :, None]
    routing.trace_rollout_payload(keys=["a"], data={"routed_experts": routes, "input_lengths": [3]})
    (path,) = tmp_path.iterdir()
    record = json.loads(path.read_text())
    digests = [
        sum(mix(mix(t << 32 | slot) ^ expert % 2**32) for slot, expert in enumerate(row)) % 2**64
        for t, row in enumerate(rows)
    ]
    marks = b"".join((digest >> 48).to_bytes(2, "little") for digest in digests)
    assert path.name.endswith(f"_pid{os.getpid()}.jsonl") and list(record) == sorted(record)
    assert record["routed_experts"]["valid_sha256"].startswith("dca771fcc233adeb")
    assert record["layer_digests"] == [f"{sum(digests) % 2**64:016x}"]
    assert record["layer_marks"] == [base64.b64encode(marks).decode()]
    assert (record["fallback_rows"], record["max_expert"], record["world_size"]) == (1, 3, 1)


def test_dtype_and_padding_on_either_side_do_not_change_a_hash(tmp_path):
    routes, mask = sound_routes(), runs.MASK
    routing.trace_rollout_payload(keys=KEYS, data=batch(routes.astype(np.int64)))
    left = np.full_like(routes, 5)
    left[mask[:, ::-1]] = routes[mask]
    data = {"routed_experts": jax.device_put(left)}
    routing.trace_tq_fetch_payload(stage="train", keys=KEYS, data=data, mask=mask[:, ::-1])
    with routing.r3_trace_stage("train"):
        routing.trace_replay(routes=left, used=left[:, :-1], backward=True)
    assert routing.check_trace(tmp_path, train_only=True, require_forward_verify=True).passed


@pytest.mark.parametrize(
    ("ours", "theirs", "on"),
    [(None, None, False), (None, "Yes", True), ("0", "1", False), ("ON", "0", True)],
)
def test_our_setting_comes_before_upstreams(monkeypatch, ours, theirs, on):
    monkeypatch.delenv("JAXREFIT_R3_TRACE")
    for name, value in (("JAXREFIT_R3_TRACE", ours), ("NRL_R3_TRACE", theirs)):
        if value is not None:
            monkeypatch.setenv(name, value)
    assert routing.r3_trace_enabled() is routing.r3_trace_verify_forward_enabled() is on


def test_when_off_nothing_is_touched_or_counted(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXREFIT_R3_TRACE", "off")
    runs.run_context_parallel()
    routing.trace_rollout_payload(keys=object(), data=object())
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("JAXREFIT_R3_TRACE", "on")
    with routing.maybe_r3_trace_stage("train", enabled=False):
        assign(object())
    runs.run()
    assert routing.check_trace(tmp_path).passed


@pytest.mark.parametrize(("steps", "traced"), [("-3", set()), ("2", {1, 2})])
def test_only_the_first_steps_are_traced(monkeypatch, tmp_path, steps, traced):
    monkeypatch.setenv("NRL_R3_TRACE_STEPS", steps)
    for _ in range(3):
        runs.run()
    assert {record["trace_step"] for record in records(tmp_path)} == traced


def test_a_call_without_routes_counts_as_a_step(tmp_path):
    routing.trace_rollout_payload(keys=KEYS, data={"input_lengths": runs.LENGTHS})
    routing.trace_rollout_payload(keys=KEYS, data=batch(sound_routes()))
    assert not records(tmp_path)


def test_limits_cap_previews_and_context_parallel_records_alone(monkeypatch, tmp_path):
    runs.switch_on(monkeypatch, tmp_path, samples=1, microbatches=1, verify_forward=0)
    runs.run_context_parallel()
    samples = records(tmp_path, "rollout_payload_sample")
    assert [len(r["routed_experts"]["valid_preview"]) for r in samples] == [16, 0, 0]
    assert [r["microbatch_idx"] for r in records(tmp_path, "cp_routed_experts")] == [1, 1]
    assert not records(tmp_path, "router_replay_forward_verify")
    assert {failure.rule for failure in routing.check_trace(tmp_path).failures} == {7}


def test_rows_are_traced_to_the_latest_fetch_or_to_what_is_given(tmp_path):
    routes = sound_routes()
    with routing.r3_trace_stage("prev-logprob"):
        assign(routes[:, :, 0])
        for keys in (KEYS, ["x", "y", "z"]):  # The second is past the last traced fetch.
            routing.trace_tq_fetch_payload(stage="prev_lp", keys=keys, data=batch(routes))
            assign(routes[:, :, 0].reshape(-1, 2))
        assign(routes[:2, :, 0])
        copies = routing.token_identity(runs.MASK[[2, 2]])
        assign(routes[[2, 2], :, 0], keys=["s2", "s2"], token_identity=copies)
    found = [r["samples"] for r in records(tmp_path, "router_replay_assignment")]
    assert [s and list(s) for s in found] == [None, KEYS, ["x", "y", "z"], None, ["s2"]]
    assert found[4]["s2"] == found[1]["s2"]


def test_a_stage_belongs_to_its_thread_and_lines_never_interleave(monkeypatch, tmp_path):
    def act(stage):
        with routing.maybe_r3_trace_stage(stage, enabled=stage != "none"):
            for _ in range(20):
                routing.trace_router_replay_action(action=stage, layer_number=None)

    with routing.r3_trace_stage("outer"), ThreadPoolExecutor(3) as pool:
        list(pool.map(act, ["a", "b", "none"]))
    found = records(tmp_path)
    assert sorted((r["stage"], r["action"]) for r in found) == [("a", "a")] * 20 + [("b", "b")] * 20
    assert not {"layer_number", "tensor", "replay_backward_list_len"} & set(found[0])


def test_a_forward_mismatch_is_written_and_then_raised(tmp_path):
    routes = sound_routes()
    used = routes.copy()
    routes[0, 0, 0] = -1  # Matches anything.
    used[2, 3, 1] = used[2, 3, 1, ::-1]
    routing.trace_tq_fetch_payload(stage="train", keys=KEYS, data=batch(routes))
    with routing.r3_trace_stage("train"):
        with pytest.raises(jr.RefitError, match="layer 4, key 's2', token 3"):
            routing.trace_replay(routes=routes, used=used, layer_numbers=[2, 4, 6])
        with pytest.raises(jr.RefitError, match="expected shape"):
            routing.trace_router_replay_forward_verify(
                layer_number=1, expected=used, actual=used[0]
            )
    found = records(tmp_path, "router_replay_forward_verify")
    assert [r["matches_expected"] for r in found] == [True, False, True, False]
    failures = [f for f in routing.check_trace(tmp_path).failures if f.rule == 4]
    assert [(f.key, f.layer, f.token) for f in failures] == [("s2", 4, 3), (None, 1, None)]


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        (KEYS[:2], {}, "keys: expected 3"),
        ("abc", {}, "sequence of strings"),
        ([0, 1, 2], {}, r"keys\[0\]"),
        (KEYS, {"input_lengths": [8, 9, 1]}, r"input_lengths\[1\]"),
        (KEYS, {"input_ids": np.zeros((3, 7), int)}, "input_ids: expected shape"),
        (KEYS, {"routed_experts": np.zeros((3, 8, 3, 2))}, "expected integers"),
        (KEYS, {"routed_experts": np.zeros((3, 8, 2), int)}, r"\(B, S, L, K\)"),
    ],
)
def test_a_bad_payload_is_refused_before_anything_is_written(tmp_path, keys, change, message):
    with pytest.raises(jr.RefitError, match=message):
        routing.trace_rollout_payload(keys=keys, data=batch(sound_routes()) | change)
    assert not records(tmp_path)


def test_bad_settings_and_calls_inside_jit_say_what_to_do(monkeypatch, tmp_path):
    with routing.r3_trace_stage("train"), pytest.raises(jr.RefitError, match="call outside"):
        jax.eval_shape(assign, sound_routes())
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXREFIT_R3_TRACE_DIR", str(tmp_path / "file"))
    with pytest.raises(jr.RefitError, match="cannot write"):
        runs.run()
    monkeypatch.setenv("NRL_R3_TRACE_STEPS", "1.5")
    with pytest.raises(jr.RefitError, match="NRL_R3_TRACE_STEPS: expected an integer"):
        runs.run()
