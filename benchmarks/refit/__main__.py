"""Measures refit. With no option that describes a case, it runs all those of the docs."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.refit import plots, tables
from benchmarks.refit.cases import DENSITIES, Case
from benchmarks.refit.link import measure_links
from benchmarks.refit.measure import fill_cache, measure
from benchmarks.refit.module import measure_module
from benchmarks.refit.snapshots import snapshots

ROOT = Path(__file__).parents[2]
CACHE, FIGURES = ROOT / ".cache" / "bench", ROOT / "docs" / "benchmarks"
PAGES = [ROOT / name for name in ("README.md", "docs/benchmarks.md", "docs/codecs.md")]


def suite(files: dict[str, Path]) -> list[Case]:
    step = {"steps 10 to 11": (files["10"], files["11"])}
    steps = step | {"steps 2 to 10": (files["2"], files["10"])}
    return [
        Case("1 device", steps, DENSITIES, scattered=(0.01,), peers=True),
        Case("8 devices", step, (0.01, 0.3), devices=8, peers=True),
        Case("float32 masters", step, masters=True),
        Case("10 x the leaves", step, copies=10),
        Case("10 x the rows", step, rows=10),
        Case("10,000 small leaves", densities=(0.01,), leaves=10_000),
        Case("1 device, new machine", step, has_empty_cache=True),
    ]


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    fields = ("devices", "masters", "densities", "copies", "rows", "leaves")
    given = {name: value for name in fields if (value := getattr(options, name))}
    if options.docs and (given or options.snapshots):
        parser.error("--docs needs the whole suite, so leave out the options of a single case")
    if options.leaves and (options.snapshots or not options.densities):
        parser.error("--leaves needs --densities, and takes the place of --snapshots")
    if not all(0 < x <= 1 for x in options.densities or ()):
        parser.error("--densities are shares of the elements: above 0, and at most 1")
    if missing := [file for file in options.snapshots or () if not file.is_file()]:
        parser.error(f"--snapshots: there is no file {missing[0]}")

    is_suite = not given and not options.snapshots
    if is_suite:
        cases = suite(_apart(snapshots, CACHE))
    elif options.leaves:
        cases = [Case("your case", peers=True, **given)]
    else:
        old, new = options.snapshots or map(_apart(snapshots, CACHE).get, ("10", "11"))
        cases = [Case("your case", {"old to new": (old, new)}, peers=True, **given)]

    if is_suite:
        _apart(fill_cache)
    results: dict[str, Any] = {"cases": {}}
    options.output.mkdir(parents=True, exist_ok=True)
    for case in cases:
        if (result := _apart(measure, case, options.repeats)) is not None:
            results["cases"][case.name] = result
        elif is_suite:
            print(f"Left out {case.name!r}, as this machine has fewer.", file=sys.stderr)
        else:
            parser.error(f"--devices: this machine has fewer than {case.devices}")
        _save(results, options.output)
    if is_suite:
        results["module"] = _apart(
            measure_module, cases[0].steps["steps 10 to 11"], options.repeats
        )
        results["links"] = _apart(measure_links, cases[0].steps["steps 10 to 11"])
    found = tables.tables(results)
    for folder in [options.output, FIGURES] if options.docs else [options.output]:
        _save(results, folder)
        plots.draw(results, folder)
    for page in PAGES if options.docs else ():
        page.write_text(tables.fill(page.read_text(encoding="utf-8"), found), encoding="utf-8")
    print(*found.values(), sep="\n")
    print(f"Every server's bits equalled its trainer's. JSON and plots: {options.output}")


def _parser() -> argparse.ArgumentParser:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("expected at least 1")
        return int(text)

    parser = argparse.ArgumentParser("python -m benchmarks.refit", description=__doc__)
    parser.add_argument("--repeats", type=count, default=15, help="the most timed calls of a kind")
    parser.add_argument("--output", type=Path, default=CACHE, help="a folder for JSON and plots")
    parser.add_argument("--docs", action="store_true", help="rewrite the docs' tables and plots")
    case = parser.add_argument_group("a single case")
    case.add_argument(
        "--snapshots",
        nargs=2,
        type=Path,
        metavar=("OLD", "NEW"),
        help="two bf16 safetensors files (default: steps 10 and 11 of the recipe, made once)",
    )
    case.add_argument("--devices", type=count, help="devices to shard over")
    case.add_argument("--masters", action="store_true", help="publish from float32 weights")
    case.add_argument("--densities", nargs="+", type=float, help="made-up changes, such as 0.01")
    case.add_argument("--copies", type=count, help="multiply the number of leaves")
    case.add_argument("--rows", type=count, help="multiply each leaf's first axis")
    case.add_argument("--leaves", type=count, help="use this many small random leaves")
    return parser


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in a new process. This one never starts JAX, which would hold on to the devices."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _save(results: dict[str, Any], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
