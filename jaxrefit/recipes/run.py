"""The loop behind `jaxrefit run`: sample, learn, publish, pull, compare.

This process is the driver. It holds no weights and starts no JAX backend. Samples pass through it
as JSON, while weights go from the trainer to the rollout through the store alone.
"""

import contextlib
import dataclasses
import statistics
import tempfile
import time
from collections.abc import Iterator

import jaxrefit as jr

from .config import RunConfig
from .hub import model_directory
from .processes import Workers

_COLUMNS = "{:>4} {:>7} {:>6} {:>6} {:>8} {:>9} {:>8} {:>8} {:>7}  {}"
_HEADINGS = "step version reward groups changed sent /dense publish pull sha256"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Refit:
    """One version's way from the trainer to the rollout."""

    version: int
    kind: str
    changed: float
    sent_bytes: int
    dense_bytes: int
    seconds: float
    pull_seconds: float
    sha256: dict[str, str]  # By role.

    @property
    def identical(self) -> bool:
        return self.sha256["trainer"] == self.sha256["rollout"]


def run(config: RunConfig) -> None:
    """Runs GRPO in a trainer process and a rollout process, and prints a line for each step.

    Raises:
        RefitError: A process died, or the two sides' weights differ after some step.
    """
    start = time.perf_counter()
    with _started(config) as workers:
        _say(_COLUMNS.format(*_HEADINGS.split()))
        _report(0, "-", "-", _refit(workers, 0))
        rewards, refits = [], []
        for step in range(1, config.steps + 1):
            samples = workers.call("rollout", "sample", step=step)
            learned = workers.call("trainer", "learn", **samples)
            rewards.append(statistics.mean(map(statistics.mean, samples["rewards"])))
            refits.append(_refit(workers, step))
            groups = f"{learned['varied_groups']}/{config.sampling.prompts}"
            _report(step, f"{rewards[-1]:.3f}", groups, refits[-1])
    sent, dense = sum(r.sent_bytes for r in refits), sum(r.dense_bytes for r in refits)
    _say(
        f"\nBit-identical at step {config.steps} and at every step before it, in "
        f"{time.perf_counter() - start:.0f} s. After step 0, sent {_size(sent)} against "
        f"{_size(dense)} dense. Reward went from {rewards[0]:.3f} to {rewards[-1]:.3f}."
    )


@contextlib.contextmanager
def _started(config: RunConfig) -> Iterator[Workers]:
    settings = config.model_dump(mode="json")
    _say(f"model    {config.model.name or 'random'}, served in {config.refit.dtype}")
    if config.model.name is not None:
        # Download once, here, rather than in both workers.
        settings["model"]["name"] = str(model_directory(config.model.name).absolute())
    with contextlib.ExitStack() as stack:
        store, scratch = config.refit.store, None
        if store is None:
            store = scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxrefit-"))
        _say(f"store    {store}{' (temporary)' if scratch else ''}")
        workers = stack.enter_context(Workers(scratch))
        for role, process in (("trainer", config.trainer), ("rollout", config.rollout)):
            pid = workers.start(role, process.env)
            mesh = " ".join(f"{axis}={size}" for axis, size in process.mesh.items())
            devices = "simulated cpu" if process.platform == "cpu" else process.platform
            _say(f"{role}  pid {pid}, mesh {mesh}, {process.axis_type} axes, {devices} devices")
        _say("\nStep 0 sends the whole model. The first steps also compile.\n")
        workers.call_all("build", config=settings, store=store)
        yield workers


def _refit(workers: Workers, step: int) -> _Refit:
    published = workers.call("trainer", "publish", step=step)
    pulled = workers.call("rollout", "pull", version=published["version"])
    sha256 = workers.call_all("fingerprint")
    return _Refit(**published, pull_seconds=pulled["seconds"], sha256=sha256)


def _report(step: int, reward: str, groups: str, refit: _Refit) -> None:
    """Prints the step's line, and ends the run if the two sides differ."""
    _say(
        _COLUMNS.format(
            step,
            refit.version,
            reward,
            groups,
            "whole" if refit.kind == "anchor" else f"{refit.changed:.3%}",
            _size(refit.sent_bytes),
            f"{refit.sent_bytes / refit.dense_bytes:.3%}",
            f"{refit.seconds:.2f} s",
            f"{refit.pull_seconds:.2f} s",
            f"{refit.sha256['rollout'][:8]} {'agrees' if refit.identical else 'DIFFERS'}",
        )
    )
    if not refit.identical:
        raise jr.RefitError(
            f"step {step}, version {refit.version}: the rollout's weights are not the trainer's. "
            f"Expected SHA-256 {refit.sha256['trainer']}, found {refit.sha256['rollout']}."
        )


def _size(count: int) -> str:
    scale, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / scale:.1f} {unit}"


def _say(line: str) -> None:
    print(line, flush=True)
