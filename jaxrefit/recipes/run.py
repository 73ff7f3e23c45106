"""The loop behind `jaxrefit run`: sample, learn, publish, pull, compare.

This process is the driver. It holds no weights and never imports JAX. Samples pass through it as
JSON, while weights go from the trainer to the rollout through the store alone.
"""

import contextlib
import dataclasses
import shlex
import statistics
import time
from collections.abc import Iterator

import jaxrefit as jr

from .config import Model, RunConfig
from .hub import model_directory
from .processes import Workers

_WIDTHS = {
    **{"step": 4, "version": 7, "reward": 6, "groups": 6, "rerouted": 8, "gap": 7},
    **{"changed": 8, "sent": 9, "/dense": 8, "publish": 8, "pull": 7},
}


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
    _say(f"model    {config.model.name or 'random'}, {_served_form(config)}")
    if config.model.name is not None:
        # Download once, here, rather than in both workers.
        directory = str(model_directory(config.model.name).absolute())
        config = config.model_copy(update={"model": Model(name=directory)})
    has_experts = config.model.architecture().num_local_experts > 0
    if config.routing is not None and not has_experts:
        raise jr.RefitError(
            "routing: expected a model with experts, found a dense one. Remove the section."
        )

    with _started(config) as workers:
        first = 0 if config.checkpoint is None else _resume(workers, config)
        learning = ["reward", "groups", *(["rerouted", "gap"] if has_experts else [])]
        columns = ["step", "version", *learning, "changed", "sent", "/dense", "publish", "pull"]
        _say_row({name: name for name in columns}, "sha256")
        _report(first, dict.fromkeys(learning, "-"), _refit(workers, first))
        rewards, refits = [], []
        for step in range(first + 1, config.steps + 1):
            samples = workers.call("rollout", "sample", step=step)
            learned = workers.call("trainer", "learn", **samples)
            rewards.append(statistics.mean(map(statistics.mean, samples["rewards"])))
            refits.append(_refit(workers, step))
            groups = f"{learned['varied_groups']}/{config.sampling.prompts}"
            cells = {"reward": f"{rewards[-1]:.3f}", "groups": groups}
            if has_experts:
                cells["rerouted"] = f"{learned['rerouted']:.2%}"
                cells["gap"] = f"{learned['logprob_gap']:.5f}"
            _report(step, cells, refits[-1])
            is_last = step == config.steps
            if config.checkpoint is not None and (is_last or step % config.checkpoint.every == 0):
                workers.call("trainer", "save", step=step, wait=is_last)

    if not refits:
        _say(f"\nThe run had already finished at step {first}. Raise `steps` to train on.")
        return
    sent, dense = sum(r.sent_bytes for r in refits), sum(r.dense_bytes for r in refits)
    _say(
        f"\nBit-identical at step {config.steps} and at every step before it, in "
        f"{time.perf_counter() - start:.0f} s. After step {first}, sent {_size(sent)} against "
        f"{_size(dense)} dense. Reward went from {rewards[0]:.3f} to {rewards[-1]:.3f}."
    )
    if config.routing is not None and config.routing.trace is not None:
        _say(f"Check the routes with: jaxrefit check-trace {shlex.quote(config.routing.trace)}")


def _served_form(config: RunConfig) -> str:
    form = f"served in {config.refit.dtype}"
    if config.quantize is not None:
        form += f" and {config.quantize.method}"
    if config.lora is not None:
        form += f", with adapters of rank {config.lora.rank}"
        form += "" if config.sends_adapters else " folded in"
    return form


@contextlib.contextmanager
def _started(config: RunConfig) -> Iterator[Workers]:
    with Workers() as workers:
        store = config.refit.store or workers.scratch
        _say(f"store    {store}{'' if config.refit.store else ' (temporary)'}")
        for role, process in (("trainer", config.trainer), ("rollout", config.rollout)):
            pid = workers.start(role, _trace_variables(config) | process.env)
            mesh = " ".join(f"{axis}={size}" for axis, size in process.mesh.items())
            devices = "simulated cpu" if process.platform == "cpu" else process.platform
            _say(f"{role}  pid {pid}, mesh {mesh}, {process.axis_type} axes, {devices} devices")
        first = "Step 0" if config.checkpoint is None else "Step 0, or the step to resume from,"
        whole = "the adapters whole" if config.sends_adapters else "the whole model"
        _say(f"\n{first} sends {whole}. The first steps also compile.\n")
        workers.call_all("build", config=config.model_dump(mode="json"), store=store)
        yield workers


def _trace_variables(config: RunConfig) -> dict[str, str]:
    if config.routing is None or config.routing.trace is None:
        return {}
    return {
        "JAXREFIT_R3_TRACE": "1",
        "JAXREFIT_R3_TRACE_DIR": config.routing.trace,
        "JAXREFIT_R3_TRACE_STEPS": str(config.routing.trace_steps or config.steps),
        "JAXREFIT_R3_TRACE_VERIFY_FORWARD": "1",
    }


def _resume(workers: Workers, config: RunConfig) -> int:
    """Returns the last step that is done."""
    assert config.checkpoint is not None
    resumed, directory = workers.call("trainer", "resume"), config.checkpoint.directory
    if (step := resumed["step"]) > config.steps:
        raise jr.RefitError(
            f"steps: expected at least {step}, the newest checkpoint in {directory}, found "
            f"{config.steps}. Raise it, or choose another checkpoint.directory."
        )
    if step:
        changed = f" Changed since: {', '.join(resumed['changed'])}." if resumed["changed"] else ""
        _say(f"Resumed from step {step} in {directory}.{changed}\n")
    return step


def _refit(workers: Workers, step: int) -> _Refit:
    published = workers.call("trainer", "publish", step=step)
    pulled = workers.call("rollout", "pull", version=published["version"])
    sha256 = workers.call_all("fingerprint")
    return _Refit(**published, pull_seconds=pulled["seconds"], sha256=sha256)


def _report(step: int, learning: dict[str, str], refit: _Refit) -> None:
    """Prints the step's line, and ends the run if the two sides differ."""
    cells = {
        "step": str(step),
        "version": str(refit.version),
        **learning,
        "changed": "whole" if refit.kind == "anchor" else f"{refit.changed:.3%}",
        "sent": _size(refit.sent_bytes),
        "/dense": f"{refit.sent_bytes / refit.dense_bytes:.3%}",
        "publish": f"{refit.seconds:.2f} s",
        "pull": f"{refit.pull_seconds:.2f} s",
    }
    _say_row(cells, f"{refit.sha256['rollout'][:8]} {'agrees' if refit.identical else 'DIFFERS'}")
    if not refit.identical:
        raise jr.RefitError(
            f"step {step}, version {refit.version}: the rollout's weights are not the trainer's. "
            f"Expected SHA-256 {refit.sha256['trainer']}, found {refit.sha256['rollout']}."
        )


def _say_row(cells: dict[str, str], sha256: str) -> None:
    _say(f"{' '.join(cell.rjust(_WIDTHS[name]) for name, cell in cells.items())}  {sha256}")


def _size(count: int) -> str:
    scale, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / scale:.1f} {unit}"


def _say(line: str) -> None:
    print(line, flush=True)
