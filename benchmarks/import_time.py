"""What importing jaxrefit adds to importing `flax.nnx`: `python -m benchmarks.import_time`.

Each sample is a new interpreter. "Installed" reads bytecode, as after `pip install`. "Source"
compiles jaxrefit's modules every time, as in a checkout under PYTHONDONTWRITEBYTECODE.
"""

import argparse
import compileall
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jaxrefit

_STAGES = {  # They run in order, and each figure includes those before it.
    "import jaxrefit": "import jaxrefit",
    "and Publisher, Subscriber": "jaxrefit.Publisher, jaxrefit.Subscriber",
    "and every other name": "from jaxrefit import *",
}
_PROGRAM = """
import json, sys, time
from flax import nnx
sys.path.insert(0, sys.argv[1])
wall, cpu, times = time.perf_counter(), time.process_time(), []
for statement in sys.argv[2:]:
    exec(statement)
    times.append([time.perf_counter() - wall, time.process_time() - cpu])
assert jaxrefit.__file__.startswith(sys.argv[1])
print(json.dumps(times))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    print(f"Median of {rounds} rounds, in ms: wall time (CPU time)")
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory) / "jaxrefit"
        no_bytecode = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(jaxrefit.__file__).parent, copy, ignore=no_bytecode)
        _measure("source", directory, rounds)
        compileall.compile_dir(copy, quiet=1)
        _measure("installed", directory, rounds)


def _measure(form: str, directory: str, rounds: int) -> None:
    command = [sys.executable, "-B", "-c", _PROGRAM, directory, *_STAGES.values()]
    samples = [json.loads(subprocess.check_output(command)) for _ in range(rounds)]
    for stage, times in zip(_STAGES, zip(*samples, strict=True), strict=True):
        wall, cpu = (1e3 * statistics.median(x) for x in zip(*times, strict=True))
        print(f"{form:10} {stage:26} {wall:7.1f} ({cpu:.1f})")


if __name__ == "__main__":
    main()
