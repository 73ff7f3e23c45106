"""Runs a module as the processes of one ``jax.distributed`` job, on this machine's CPU."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def launch(
    module: str, processes: int, devices: int, argument: Any
) -> Iterator[Callable[[], list[Any]]]:
    """Yields a function that waits for the job, and returns what each ``serve`` returned."""
    address, root = f"127.0.0.1:{free_port()}", Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, children = Path(name), []
        for rank in range(processes):
            job = json.dumps([address, processes, rank, devices, name, argument])
            child = subprocess.Popen(
                [sys.executable, "-m", module, job],
                cwd=root,
                env={**os.environ, "JAX_PLATFORMS": "cpu"},
                stdout=stack.enter_context((folder / f"{rank}.log").open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(child.wait)
            stack.callback(child.kill)
            children.append(child)

        def results() -> list[Any]:
            while not all(codes := [child.poll() == 0 for child in children]):
                if any(child.returncode for child in children):
                    logs = [file.read_text()[-5000:] for file in sorted(folder.glob("*.log"))]
                    raise RuntimeError(f"A process of {module} failed:\n" + "\n---\n".join(logs))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    children[codes.index(False)].wait(0.2)
            return [json.loads((folder / f"{n}.json").read_text()) for n in range(processes)]

        yield results


def serve(work: Callable[[Any], Any]) -> None:
    """In a launched process: joins the job, and calls ``work`` with the argument."""
    import jax

    address, processes, rank, devices, folder, argument = json.loads(sys.argv[1])
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        address,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    try:
        (Path(folder) / f"{rank}.json").write_text(json.dumps(work(argument)))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
        os._exit(1)  # An ordinary exit would wait for the other processes.
