"""The compiled loops: safe on any tile, loaded late, and able to do without their cache."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.core.schema import LeafInfo, Schema
from jaxrefit.wire import packing
from jaxrefit.wire.layout import Layout, Shard
from jaxrefit.wire.tiles import Region
from tests.support import BF16, fast_tile

ROOT = Path(__file__).parents[2]
EVERY_WIDTH = ["bfloat16", "float8_e4m3fn", "float32", "float64"]


@pytest.mark.parametrize(
    ("rounds", "dtypes"),
    [(2000, ["bfloat16"]), pytest.param(60_000, EVERY_WIDTH, marks=pytest.mark.large)],
)
def test_a_tile_with_any_content_is_refused_or_stays_in_its_region(rounds, dtypes):
    command = [sys.executable, "-m", "tests.wire.fuzz_unpack", "0", str(rounds), *dtypes]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    for codec in ("fast", "compact"):
        for outcome in ("sound", "decoded", "refused"):
            assert outcomes[f"{codec} {outcome}"] > rounds / 100


def test_indices_reach_past_2_to_the_32_in_a_leaf_that_the_host_holds_whole():
    shape = (80, 8192, 28672)
    whole = tuple(map(range, shape))
    layout = Layout(Schema((LeafInfo((("w",),), shape, BF16),)), [Shard(0, whole, whole, 1)])
    region = Region((0,), (79, 4096, 28000), (1, 4096, 672))
    table = packing.unpack([fast_tile(region, [0, region.volume - 1], np.ones(2, "u2"))], layout)
    assert table.indices[:2].tolist() == [(79 * 8192 + 4096) * 28672 + 28000, np.prod(shape) - 1]


SUMS = """
import sys
import numpy as np
import jaxrefit as jr

jr.HostSubscriber("unused").close()
assert "numba" not in sys.modules
from jaxrefit.wire import whole
from jaxrefit.wire.tiles import Region

tile = whole.encode(Region((0,), (0,), (999,)), np.full(999, 7, np.uint16))
print(jr.__file__, tile.codec)
"""


def test_numba_loads_late_and_works_where_no_cache_can_be_written(tmp_path):
    package = tmp_path / "jaxrefit"
    ignored = shutil.ignore_patterns("__pycache__", "recipes")
    shutil.copytree(Path(jr.__file__).parent, package, ignore=ignored)
    # Permissions do not stop root, but a file in a directory's place stops everyone.
    blocked = package / "wire" / "loops" / "__pycache__"
    blocked.touch()
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    options = {"cwd": tmp_path, "env": os.environ | places, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", SUMS], **options)
    assert done.stdout.split() == [str(package / "__init__.py"), "planes"], done.stderr
    assert not list(tmp_path.rglob("*.nbi"))
