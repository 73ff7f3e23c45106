"""Results as the Markdown tables of the docs."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.refit import model
from benchmarks.refit.cases import DENSITIES, percent
from benchmarks.refit.measure import APPLIED, CODECS, DENSE_FILE, DENSE_XOR, FLOOR, HOST

Results = dict[str, Any]

_HOST_COST = Path(__file__).parents[2] / "docs" / "benchmarks" / "host_cost.json"
_THREADS = 16  # Of a process, in the estimate for large models.
_SIDES = [f"{codec} {side}" for codec in CODECS for side in ("publish", "pull")]
_MARKED = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def tables(results: Results) -> dict[str, str]:
    """Those that the results allow, by the name that marks each one's place in a page."""
    cases = results["cases"]
    first = next(iter(cases.values()))
    change = next(iter(first["changes"].values()))
    found = {
        "machine": f"{first['hardware']}, jax {first['jax']}\n",
        "peers": _peers(change),
        "changes": _changes({name: x for name, x in cases.items() if "new machine" not in name}),
        "cold": _cold(cases),
    }
    if "dense file" in change["methods"]:
        found |= {"headline": _headline(change), "anchors": _anchors(cases)}
    if "links" in results:
        host_cost = json.loads(_HOST_COST.read_text(encoding="utf-8"))
        found |= {
            "module": _module(results["module"]),
            "host": _host(host_cost),
            "winners": _winners(first),
            "links": _links(first, results["links"]),
            "paper": _paper(first, host_cost),
        }
    return found


def fill(page: str, found: dict[str, str]) -> str:
    return _MARKED.sub(lambda match: f"{match[1]}{found[match[2]]}\n{match[3]}", page)


def _headline(change: Results) -> str:
    methods = change["methods"]

    def row(title: str, send: str, apply: str) -> list[str]:
        applied = _time(methods[apply]["seconds"])
        return [title, _size(methods[send]["bytes"]), _time(methods[send]["seconds"]), applied]

    rows = [row(f'jaxrefit, `codec="{x}"`', f"{x} publish", f"{x} pull") for x in CODECS]
    rows.append(row("NeMo RL's method: gaps and XORs under zstd", HOST, HOST + APPLIED))
    rows.append(row("slime's method: zstd of the dense XOR", DENSE_XOR, DENSE_XOR + APPLIED))
    rows.append(row("a dense copy, as one file", DENSE_FILE, DENSE_FILE + APPLIED))
    return _table(["", "bytes", "to send", "to apply"], rows)


def _peers(change: Results) -> str:
    host, rows = change["methods"][HOST]["seconds"], []
    for name, x in change["methods"].items():
        sizes = [f"{x['bytes']:,}", _each(x["bytes"], change)]
        times = [f"{1000 * x['seconds']:.0f}", f"{x['seconds'] / host:.2f}"]
        sends_nothing = name == FLOOR or name.endswith(("pull", APPLIED))
        rows.append([name, *(["", ""] if sends_nothing else sizes), *times])
    return _table(["method", "bytes", "per change", "ms", "x host"], rows)


def _changes(cases: Results) -> str:
    rows = []
    for name, case in cases.items():
        for title, change in case["changes"].items():
            methods = change["methods"]
            sizes = [methods[x]["bytes"] for x in ("fast publish", "compact publish", HOST)]
            ratios = [f"{methods[x]['seconds'] / methods[HOST]['seconds']:.2f}" for x in _SIDES]
            peaks = [methods[x]["extra_memory"] for x in _SIDES]
            shares = ["?" if x is None else f"{x / case['dense_bytes']:.0%}" for x in peaks]
            rows.append(
                [
                    name if title == next(iter(case["changes"])) else "",
                    title,
                    " / ".join(_each(size, change) for size in sizes),
                    _time(methods[HOST]["seconds"]),
                    *(", ".join(pair) for pair in (ratios[:2], ratios[2:])),
                    *(", ".join(pair) for pair in (shares[:2], shares[2:])),
                ]
            )
    head = ["weights", "change", "bytes per change: fast / compact / host", "host"]
    head += [f"{codec}: {what}" for what in ("x host", "memory") for codec in CODECS]
    return _table(head, rows)


def _cold(cases: Results) -> str:
    rows = []
    for name, case in cases.items():
        cells = [("fast", "anchor"), ("fast", "delta"), ("compact", "delta")]
        pairs = [
            ", ".join(
                f"{case['cold'][codec][f'{kind} {side}']:.1f}" for side in ("publish", "pull")
            )
            for codec, kind in cells
        ]
        rows.append([name, *pairs])
    head = ["weights", "anchor, s", "first fast delta, s", "first compact delta, s"]
    return _table(head, rows)


def _winners(sweep: Results) -> str:
    rows = []
    for density in DENSITIES:
        fast, compact, dense = (model.cost(sweep, x, density) for x in model.METHODS)
        limit = max(model.break_even(fast, dense), model.break_even(compact, dense))
        speeds = [min(model.break_even(compact, fast), limit), limit]
        rows.append([percent(density), *map(_speed, speeds)])
    return _table(["changed", "compact wins below", "dense wins above"], rows)


def _speed(limit: float) -> str:
    """A link's speed at which another method begins to win. It may win at none."""
    return f"{_size(limit)}/s" if 0 < limit < math.inf else "never"


def _links(sweep: Results, links: Results) -> str:
    rows = []
    for x in links["rows"]:
        density = x["changed"] / x["elements"]
        cost = model.cost(sweep, x["method"], density)
        predicted = cost.refit_seconds(x["elements"], x["link"]) + links["idle"]
        rows.append(
            [
                f"{x['elements'] / 1e6:.0f}M, {density:.1%}",
                x["method"],
                f"{_size(x['link'])}/s",
                _time(predicted),
                _time(x["seconds"]),
                f"{predicted / x['seconds'] - 1:+.0%}",
            ]
        )
    return _table(["parameters, changed", "method", "link", "model", "measured", "error"], rows)


def _anchors(cases: Results) -> str:
    rows = []
    for name, case in cases.items():
        if anchor := case.get("anchor"):
            file, *sides = (anchor["seconds"][x] for x in ("dense file", "publish", "pull"))
            times = [f"{_time(x)} ({x / file:.1f}x)" for x in sides]
            memory = f"{anchor['extra_memory'] / case['dense_bytes']:.0%}"
            rows.append([name, _size(anchor["bytes"]), _time(file), *times, memory])
    return _table(["weights", "bytes", "dense file", "publish", "pull", "memory"], rows)


def _module(seconds: dict[str, float]) -> str:
    head = ["`publish` of a dict", "`publish` of the module", "`publish_async` of the module"]
    return _table(head, [[_time(x) for x in seconds.values()]])


def _host(host_cost: Results) -> str:
    rows = [
        [side, *(f"{x[key]:.1f}" for key in ("host", "loops", "zstd", "files", "gil"))]
        for side, x in host_cost["nanoseconds_per_change"].items()
    ]
    return _table(
        ["ns for each change", "all", "compiled loops", "zstd", "files", "needs the GIL"], rows
    )


def _paper(sweep: Results, host_cost: Results) -> str:
    rows, density = [], host_cost["density"]
    for name, parameters, processes in [("8B", 8e9, 1), ("70B", 7e10, 1), ("70B", 7e10, 8)]:
        changes = parameters * density / processes
        work = [model.host_seconds(host_cost, x, changes, _THREADS) for x in ("publish", "pull")]
        sizes = [parameters * model.cost(sweep, x, density).bytes for x in ("fast", "dense")]
        travel = [2 * size / (10e9 / 8) / processes for size in sizes]
        cells = [*map(_time, work), _size(sizes[0]), _time(sum(work) + travel[0]), _time(travel[1])]
        rows.append([name, str(processes), *cells])
    head = ["model", "processes", "host: publish", "host: pull", "bytes", "refit", "dense copy"]
    return _table(head, rows)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:], ""])


def _each(size: int, change: Results) -> str:
    return f"{size / change['changed']:.2f}" if change["changed"] else "-"


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _time(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 100 else f"{seconds:,.0f} s"
