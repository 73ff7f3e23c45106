"""What the archives hold, and with `make test-install`, whether they work once installed."""

import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

import jaxrefit as jr

ROOT = Path(__file__).parents[1]
CONFIGS = sorted(ROOT.glob("configs/*.yaml"))
# Without this capability, even root cannot write to a read-only directory.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
REFIT = """
import importlib.util, sys
import jax.numpy as jnp
from flax import nnx
import jaxrefit as jr
from jaxrefit import *

assert jr.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["pydantic", "tokenizers", "PIL", "av"]))
model, served = (nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in (0, 1))
publisher, subscriber = jr.Publisher("store"), jr.Subscriber("store")
for _ in range(2):
    model.bias[...] += 1
    report = publisher.publish(model)
    subscriber.pull(served)
assert report.kind == "delta" and jnp.array_equal(served.kernel[...], model.kernel[...])
assert served.bias[...].tolist() == [2] * 8
"""


def build(builder, source, directory):
    (archive,) = builder(str(source)).build(directory=str(directory), versions=["standard"])
    return Path(archive)


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(WheelBuilder, ROOT, tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_the_source_the_configs_and_nothing_else(wheel):
    files = {name: data for name, data in contents(wheel).items() if ".dist-info/" not in name}
    expected = {str(file.relative_to(ROOT)): file for file in ROOT.glob("jaxrefit/**/*.py")}
    expected["jaxrefit/py.typed"] = ROOT / "jaxrefit/py.typed"
    expected |= {f"jaxrefit/recipes/configs/{file.name}": file for file in CONFIGS}
    inputs = ROOT.glob("examples/own_task/*.*")
    expected |= {f"jaxrefit/recipes/{file.relative_to(ROOT)}": file for file in inputs}
    assert files.keys() == expected.keys() and CONFIGS
    assert [name for name in files if files[name] != expected[name].read_bytes()] == []


def test_the_sdist_holds_the_tests_data_and_builds_the_same_wheel(wheel, tmp_path):
    with tarfile.open(build(SdistBuilder, ROOT, tmp_path)) as archive:
        assert all(member.isfile() for member in archive)
        names = {name.partition("/")[2] for name in archive.getnames()}
        archive.extractall(tmp_path, filter="data")
    data = [*CONFIGS, *filter(Path.is_file, ROOT.glob("tests/golden/**/*"))]
    assert {str(file.relative_to(ROOT)) for file in data} <= names
    hidden = {name for name in names if any(x.startswith((".", "__py")) for x in name.split("/"))}
    assert hidden == {".gitignore"}
    rebuilt = build(WheelBuilder, tmp_path / f"jaxrefit-{jr.__version__}", tmp_path)
    assert contents(rebuilt) == contents(wheel)


@pytest.mark.install
@pytest.mark.parametrize("python", ["PYTHON311", "PYTHON312"])
def test_it_works_outside_the_checkout_from_a_wheel_and_from_git(python, wheel, tmp_path):
    """One environment serves all three installs. The one from git takes the last commit."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["XDG_CACHE_HOME"] = str(tmp_path / "cache")  # The loops are cached there instead.

    def call(program, *arguments, status=0, **variables):
        command = [*AS_A_USER, tmp_path / "venv" / "bin" / program, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=env | variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def assert_runs(name, steps):
        (package,) = tmp_path.glob("venv/lib/*/site-packages/jaxrefit")
        subprocess.run(["chmod", "-R", "a-w", package], check=True)
        try:
            write = f"open({str(package / 'new')!r}, 'w')"
            assert "PermissionError" in call("python", "-c", write, status=1)
            output = call("jaxrefit", "run", name, f"steps={steps}")
        finally:
            subprocess.run(["chmod", "-R", "u+w", package], check=True)
        assert f"config   {tmp_path / 'venv'}" in output
        assert f"Bit-identical at step {steps} " in output

    subprocess.run([os.environ[python], "-m", "venv", tmp_path / "venv"], check=True)
    call("pip", "install", wheel)
    call("python", "-c", REFIT, NUMBA_CACHE_DIR=str(tmp_path / "loops"))
    assert "pip install 'jaxrefit[recipes]'" in call("jaxrefit", "run", "tiny", status=1)

    call("pip", "install", f"{wheel}[recipes]")
    assert_runs("tiny", 25)

    call("pip", "uninstall", "--yes", "jaxrefit")
    assert "No module named" in call("python", "-c", "import jaxrefit.cli", status=1)
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older pips demand a host.
    call("pip", "install", f"jaxrefit[recipes] @ {url}")
    assert_runs("tiny", 2)
    script = "import sys, jaxrefit.recipes.config_file as x; [*map(x.load_config, sys.argv[1:])]"
    call("python", "-c", script, *(file.stem for file in CONFIGS))
