import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrefit as jr
from tests.checkpoint.states import files_of, names_in
from tests.checkpoint.two_processes import weights
from tests.support import abstract, assert_same_bits, on_device, sharding


def test_two_processes_and_one_read_each_other_and_fail_together(tmp_path):
    state = weights()
    jr.save_checkpoint(tmp_path / "from one", on_device(state, sharding((2,), "x")))
    damaged = shutil.copytree(tmp_path / "from one", tmp_path / "damaged")
    last_row = state["rows"][-1].tobytes()  # Only process 1 reads it.
    for name, data in files_of(damaged).items():
        (damaged / name).write_bytes(data.replace(last_row, last_row[::-1]))

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with contextlib.ExitStack() as stack:
        processes = []
        for index in (0, 1):
            command = [
                sys.executable,
                "-m",
                "tests.checkpoint.two_processes",
                str(index),
                str(port),
            ]
            process = subprocess.Popen(
                [*command, tmp_path],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in reversed(processes):
            output = process.communicate(timeout=240)[0]
            assert "finished" in output, output

    assert not (tmp_path / "nowhere").exists() and names_in(tmp_path / "run [2]") == ["2", "3"]
    target = abstract(state, sharding((2,), None, "x"))
    loaded, missing, _ = jr.load_checkpoint(tmp_path / "run [2]/2", target, strict="return_all")
    assert_same_bits(loaded, state)
    assert missing == {"at", "host", "key"}
    with pytest.raises(jr.RefitError, match="at is a ShardedObject of 2 processes"):
        jr.load_checkpoint(tmp_path / "run [2]/2")
