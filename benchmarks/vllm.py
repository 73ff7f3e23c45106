"""Bytes and pauses of vLLM's ``sparse_disk`` and of the jaxrefit backend, on the same real steps.

Two servers run side by side and are updated in turn. After every update, both must hold the
trainer's bits. It also times a server's tokens while it stages, and while it does not.
``make bench-vllm`` builds their environment and runs this.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
import urllib.request
from concurrent import futures
from pathlib import Path

import jax

import jaxrefit as jr
from tests.integrations.vllm import trainer
from tests.integrations.vllm.serving import Server

TOKENS_BEFORE_STAGING = 4


def pause_to_update(server: Server, version: int, *, confirm: bool = False) -> float:
    """The seconds from asking a server to pause until it has resumed.

    With ``confirm``, every rank is asked for its version before that, as ``follow`` asks.
    """
    started = time.perf_counter()
    server.call("/pause?mode=keep", {})
    server.call("/start_weight_update", {})
    server.call("/update_weights", {"update_info": {"version": version}})
    server.call("/finish_weight_update", {})
    if confirm:
        assert {rank["version"] for rank in server.status()} == {version}
    server.call("/resume", {})
    return time.perf_counter() - started


def stage(server: Server, version: int) -> None:
    server.call("/collective_rpc", {"method": "jaxrefit_stage", "kwargs": {"version": version}})
    while server.status()[0]["staging"]:
        time.sleep(0.05)


def token_gaps(server: Server, version: int | None, count: int = 0) -> list[float]:
    """The seconds between streamed tokens: while a version is staged, or else ``count`` of them."""
    body = {"model": "model", "prompt": trainer.TEXTS[0], "max_tokens": 200, "temperature": 0}
    data = json.dumps(body | {"stream": True, "ignore_eos": True}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.address}/v1/completions", data, headers)
    times = []
    with futures.ThreadPoolExecutor(1) as pool, urllib.request.urlopen(request) as response:
        tokens = (line for line in response if line.startswith(b"data: {"))
        for _ in range(TOKENS_BEFORE_STAGING):
            next(tokens)
        times.append(time.perf_counter())
        staging = None if version is None else pool.submit(stage, server, version)
        for _ in tokens:
            times.append(time.perf_counter())
            if staging.done() if staging else len(times) > count:
                break
        if staging:
            staging.result()
    server.call("/abort_requests", {})
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    model = trainer.download()
    start, *steps = trainer.train(model, parser.parse_args().steps)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        feed = jr.export.Feed(root / "patches", model, format="vllm")
        with jr.Publisher(root / "store") as publisher:
            publisher.publish(jax.device_put(start))
            reports = [(feed.write(x), publisher.publish(jax.device_put(x))) for x in steps]
        with (
            Server(model, root / "theirs.log", backend="sparse_disk") as theirs,
            Server(model, root / "ours.log") as ours,
        ):
            init = "/init_weight_transfer_engine"
            theirs.call(init, {"init_info": {"patch_dir": str(root / "patches")}})
            ours.call(init, {"init_info": {"url": str(root / "store")}})
            for server in (theirs, ours):  # The first update builds each one's copy on the host.
                pause_to_update(server, 0)
            print("| step | changed | `sparse_disk` bytes | jaxrefit bytes |", end=" ")
            print("`sparse_disk` pause, ms | jaxrefit pause, ms |\n|---|---|---|---|---|---|")
            pauses = []
            staging_gaps = []
            other_gaps = []
            for weights, (patch, delta) in zip(steps, reports, strict=True):
                gaps = token_gaps(ours, delta.version)
                staging_gaps += gaps
                other_gaps += token_gaps(ours, None, len(gaps))
                time.sleep(1)  # The aborted request's last step must not count as a pause.
                order = (theirs, ours) if delta.version % 2 else (ours, theirs)
                seconds = {x: pause_to_update(x, delta.version, confirm=x is ours) for x in order}
                pauses.append([seconds[theirs], seconds[ours]])
                assert theirs.wrong_parameters(weights) == ours.wrong_parameters(weights) == []
                sizes = f"{patch.wire_bytes:,} | {delta.wire_bytes:,}"
                times = " | ".join(f"{1000 * pause:.0f}" for pause in pauses[-1])
                print(
                    f"| {delta.version} | {patch.changed / patch.total:.2%} | {sizes} | {times} |"
                )
    their_bytes, our_bytes = (
        sum(x.wire_bytes for x in side) for side in zip(*reports, strict=True)
    )
    their_pause, our_pause = map(statistics.median, zip(*pauses, strict=True))
    print(f"\njaxrefit takes {our_bytes / their_bytes:.3f} of the bytes,", end=" ")
    print(f"and {our_pause / their_pause:.2f} of the median pause.")
    for when, gaps in (("while it stages", staging_gaps), ("otherwise", other_gaps)):
        print(f"Between its tokens {when}: at most {1000 * max(gaps):.0f} ms,", end=" ")
        print(f"with a median of {1000 * statistics.median(gaps):.0f} ms over {len(gaps)} gaps.")


if __name__ == "__main__":
    main()
