import contextlib
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrefit as jr
from jaxrefit.files.access import resolve
from tests.buckets import gcs_bucket, s3_bucket
from tests.checkpoint.states import names_in
from tests.checkpoint.two_processes import weights
from tests.support import abstract, assert_same_bits, noise, on_device, sharding


@pytest.fixture(
    params=["disk", *(pytest.param(name, marks=pytest.mark.gcs) for name in ("gs", "s3"))]
)
def root(request, tmp_path):
    buckets = {"gs": gcs_bucket, "s3": s3_bucket}
    with buckets.get(request.param, lambda: contextlib.nullcontext(tmp_path))() as path:
        yield resolve(path)


def run_two(scenario, directory):
    """The exit status and the output of each process."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with contextlib.ExitStack() as stack:
        processes = []
        for index in (0, 1):
            arguments = map(str, (index, port, scenario, directory))
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.checkpoint.two_processes", *arguments],
                cwd=Path(__file__).parents[2],
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    return [process.returncode for process in processes], "\n".join(outputs)


def test_two_processes_and_one_read_each_other_fail_together_and_exit_cleanly(root):
    state = weights()
    for name in ("from one", "damaged"):
        jr.save_checkpoint(root / name, on_device(state, sharding((2,), "x")))
    last_row = state["rows"][-1].tobytes()  # Only process 1 reads it.
    (data,) = (entry for entry in (root / "damaged/state").iterdir() if entry.is_dir())
    for file in (data / "0/ocdbt.process_0/d").iterdir():
        file.write_bytes(file.read_bytes().replace(last_row, last_row[::-1]))

    statuses, output = run_two("together", root)
    assert statuses == [0, 0] and "Traceback" not in output, output

    assert not (root / "nowhere").exists() and names_in(root / "run [2]") == ["2", "3"]
    target = abstract(state, sharding((2,), None, "x"))
    loaded, missing, _ = jr.load_checkpoint(root / "run [2]/2", target, strict="return_all")
    assert_same_bits(loaded, state)
    assert missing == {"at", "host", "key"}
    with pytest.raises(jr.RefitError, match="at is a ShardedObject of 2 processes"):
        jr.load_checkpoint(root / "run [2]/2")


def test_a_slow_process_is_waited_for_and_a_dead_one_is_an_error_and_a_clean_exit(root):
    statuses, output = run_two("with_a_death", root)
    assert statuses == [0, -signal.SIGKILL] and "finished" in output, output
    with jr.Checkpointer(root) as checkpointer:
        assert_same_bits(checkpointer.load(), {"w": noise((8, 4), seed=1)})
        checkpointer.save(3, {})
    assert names_in(root) == ["1", "3"]
