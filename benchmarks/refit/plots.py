"""Results as pictures."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter

from benchmarks.refit import model
from benchmarks.refit.cases import DENSITIES, percent
from benchmarks.refit.measure import APPLIED, HOST

_COLORS = {"fast": "#0072B2", "compact": "#009E73", "dense": "#D55E00"}
_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def draw(results: dict[str, Any], folder: Path) -> None:
    first = next(iter(results["cases"].values()))
    figures = {"bytes": _bytes_and_time(next(iter(first["changes"].values())))}
    if all(percent(x) in first["changes"] for x in DENSITIES):
        figures |= {"density": _density(first), "links": _links(first)}
    for name, figure in figures.items():
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(folder / f"{name}.png", dpi=120, metadata={"Software": None})


def _bytes_and_time(change: dict[str, Any]) -> Figure:
    figure = Figure((9, 2.8), layout="constrained")
    sparse = {
        name: x
        for name, x in change["methods"].items()
        if x["bytes"] and not name.startswith("dense") and not name.endswith(("pull", APPLIED))
    }
    names = sorted(sparse, key=lambda name: -sparse[name]["bytes"])
    colors = [_COLORS.get(name.split()[0], "#999999") for name in names]
    labels = [f"jaxrefit, {x.split()[0]}" if x.endswith("publish") else x for x in names]
    columns = [
        ("bytes for each changed weight", "bytes", 1 / max(change["changed"], 1), "%.2f"),
        ("milliseconds to send", "seconds", 1000, "%.0f"),
    ]
    for axes, (title, key, scale, style) in zip(
        figure.subplots(1, 2, sharey=True), columns, strict=True
    ):
        bars = axes.barh(labels, [scale * sparse[name][key] for name in names], color=colors)
        axes.bar_label(bars, fmt=style, padding=3)
        axes.set(xlabel=title, xmargin=0.12)
    return figure


def _density(sweep: dict[str, Any]) -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    sizes, times = figure.subplots(1, 2)
    changes = [sweep["changes"][percent(x)] for x in DENSITIES]
    shares = [100 * x["changed"] / sweep["elements"] for x in changes]
    lines = [(f"{x} publish", x, _COLORS[x]) for x in ("fast", "compact")]
    lines += [(HOST, HOST, "#999999"), ("dense file", "dense file", _COLORS["dense"])]
    for name, label, color in lines:
        for axes, key in ((sizes, "bytes"), (times, "seconds")):
            if name in changes[0]["methods"]:
                values = [x["methods"][name][key] for x in changes]
                axes.loglog(shares, values, "o-", color=color, label=label)
    for axes, title in ((sizes, "bytes"), (times, "seconds to send")):
        axes.set(xlabel="weights changed, %", ylabel=title)
        axes.xaxis.set_major_formatter(_PLAIN)
    sizes.yaxis.set_major_formatter(EngFormatter("B"))
    times.yaxis.set_major_formatter(_PLAIN)
    sizes.legend(frameon=False)
    return figure


def _links(sweep: dict[str, Any]) -> Figure:
    figure, links = Figure((9, 3.2), layout="constrained"), np.logspace(5, 10.5, 100)
    for axes, density in zip(figure.subplots(1, 3, sharey=True), DENSITIES, strict=False):
        for method in model.METHODS:
            seconds = model.cost(sweep, method, density).refit_seconds(1e9, links)
            axes.loglog(links, seconds, color=_COLORS[method], label=method)
        axes.set(title=f"{percent(density)} changed", xlabel="link, for each worker")
        axes.xaxis.set_major_formatter(EngFormatter("B/s"))
        axes.set_xticks([1e6, 1e8, 1e10], minor=False)
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(_PLAIN)
    figure.axes[0].set_ylabel("seconds per billion weights")
    figure.axes[0].legend(frameon=False)
    return figure
