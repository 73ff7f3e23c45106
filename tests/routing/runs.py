"""Traces of made-up runs, in which a test can plant a fault."""

import json
import os

import numpy as np

import jaxrefit as jr
from tests.routing.moe import random_routes, random_tokens

KEYS = ["s0", "s1", "s2"]
LENGTHS = np.array([8, 8, 5])
MASK = np.arange(8) < LENGTHS[:, None]
STAGES = {"prev-logprob": "prev_lp", "train": "train"}


def switch_on(monkeypatch, directory, **settings):
    for name in list(os.environ):
        if "R3_TRACE" in name:
            monkeypatch.delenv(name)
    settings = {"": 1, "_DIR": directory, "_VERIFY_FORWARD": 1} | {
        f"_{name.upper()}": value for name, value in settings.items()
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"JAXREFIT_R3_TRACE{name}", str(value))


def sound_routes():
    return jr.routing.finish_routes(random_routes(3, 8, 3), MASK, num_experts=8)


def batch(routes):
    return {"routed_experts": routes, "input_lengths": LENGTHS, "input_ids": random_tokens(3, 8)}


def run(rolled_out=None, *, fetch=None, install=None, stages=tuple(STAGES)):
    """One step. `fetch` and `install` change the routes on their way into the train stage."""
    routes = sound_routes() if rolled_out is None else rolled_out
    jr.routing.trace_rollout_payload(keys=KEYS, data=batch(routes))
    for stage in stages:
        fetched = fetch(routes.copy()) if fetch and stage == "train" else routes
        installed = install(fetched.copy()) if install and stage == "train" else fetched
        jr.routing.trace_tq_fetch_payload(stage=STAGES[stage], keys=KEYS, data=batch(fetched))
        with jr.routing.r3_trace_stage(stage):
            jr.routing.trace_replay(routes=installed, used=installed, backward=stage == "train")


def run_context_parallel(cp_ranks=(0, 1)):
    """One step, packed and cut for two ranks."""
    data = batch(sound_routes())
    routes, ids = data["routed_experts"], data["input_ids"]
    packed = jr.routing.pack_routes(routes, LENGTHS, input_ids=ids, cp_size=2)
    jr.routing.trace_rollout_payload(keys=KEYS, data=data)
    for stage, fetch_stage in STAGES.items():
        jr.routing.trace_tq_fetch_payload(stage=fetch_stage, keys=KEYS, data=data)
        with jr.routing.r3_trace_stage(stage):
            for rank in cp_ranks:
                shard = jr.routing.cp_shard(packed, cp_rank=rank, cp_size=2)
                count = jr.routing.verify_token_identity(
                    shard.token_identity, routes=shard.routes, source_routes=routes
                )
                jr.routing.trace_cp_routed_experts(
                    routed_experts_cp_sharded=shard.routes,
                    token_identity_cp_sharded=shard.token_identity,
                    input_ids_cp_sharded=shard.input_ids,
                    cp_token_identity_verified_count=count,
                    cp_rank=rank,
                    cp_size=2,
                )
                jr.routing.trace_replay(
                    routes=shard.routes, used=shard.routes, backward=stage == "train"
                )


def records(directory, event=None):
    lines = [line for path in directory.glob("*.jsonl") for line in path.read_text().splitlines()]
    return [r for r in map(json.loads, lines) if event in (None, r["event"])]


def rewrite(directory, change):
    """Passes each record through `change`, which returns None to drop it."""
    (path,) = directory.glob("*.jsonl")
    changed = filter(None, map(change, records(directory)))
    path.write_text("".join(f"{json.dumps(record)}\n" for record in changed))
