import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrefit as jr
from jaxrefit.cli import main

ROOT = Path(__file__).parents[1]


def test_version_through_python_dash_m():
    command = [sys.executable, "-m", "jaxrefit", "--version"]
    assert subprocess.check_output(command, text=True) == f"jaxrefit {jr.__version__}\n"


def test_no_command_prints_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage: jaxrefit" in capsys.readouterr().err


def test_a_missing_config_is_one_line(tmp_path, capsys):
    assert main(["run", str(tmp_path / "absent.yaml")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"jaxrefit: error: {tmp_path / 'absent.yaml'}: cannot read the config")


def test_without_the_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert main(["run", str(ROOT / "configs/tiny.yaml")]) == 1
    message = capsys.readouterr().err
    assert "pydantic" in message and "pip install 'jaxrefit[recipes]'" in message


def test_without_a_network_the_demo_names_the_tiny_config(tmp_path):
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HF_") and not name.lower().endswith("_proxy")
    }
    with socket.socket() as closed:  # Bound, but not listening.
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = subprocess.run(
            [sys.executable, "-m", "jaxrefit", "run", ROOT / "configs/smollm2-grpo.yaml"],
            env=env | {"HF_HOME": str(tmp_path), "HF_ENDPOINT": endpoint},
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert result.returncode == 1
    assert "no network" in result.stderr and "configs/tiny.yaml" in result.stderr
    assert "Traceback" not in result.stderr
