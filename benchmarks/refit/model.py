"""How long a refit takes, from the size of the model, its density of change and the link."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.refit.cases import DENSITIES, percent
from benchmarks.refit.measure import CODECS, DENSE_PUT

METHODS = (*CODECS, "dense")


class Cost(NamedTuple):
    """For each parameter: the seconds of work on both sides, and the bytes sent."""

    seconds: float
    bytes: float

    def refit_seconds(self, parameters: float, link: Any, workers: int = 1) -> Any:
        """The bytes cross the link twice, to the store and from it, and nothing overlaps."""
        return parameters * (self.seconds / workers + 2 * self.bytes / link)


def cost(sweep: dict[str, Any], method: str, density: float) -> Cost:
    """Interpolated on logarithmic scales, between the made-up changes of a measured case."""
    changes = [sweep["changes"][percent(x)] for x in DENSITIES]
    names = [DENSE_PUT] if method == "dense" else [f"{method} publish", f"{method} pull"]
    seconds = [sum(x["methods"][name]["seconds"] for name in names) for x in changes]
    sizes = [x["methods"][names[0]]["bytes"] for x in changes]
    known = np.log([x["changed"] / sweep["elements"] for x in changes])
    found = (np.exp(np.interp(np.log(density), known, np.log(y))) for y in (seconds, sizes))
    return Cost(*(float(x) / sweep["elements"] for x in found))


def host_seconds(host_cost: dict[str, Any], side: str, changes: float, threads: int) -> float:
    """The time that one process's host takes for its changes, when accelerators do the rest."""
    nanoseconds = host_cost["nanoseconds_per_change"][side]
    parallel = nanoseconds["host"] - nanoseconds["gil"]
    return changes * (nanoseconds["gil"] + parallel / threads) / 1e9


def break_even(smaller: Cost, quicker: Cost) -> float:
    """The bytes a second, for each worker, below which ``smaller`` is done first."""
    if smaller.bytes > 0.99 * quicker.bytes:  # Between equals, the noise in the times would decide.
        return 0
    if smaller.seconds <= quicker.seconds:
        return float("inf")
    return 2 * (quicker.bytes - smaller.bytes) / (smaller.seconds - quicker.seconds)
