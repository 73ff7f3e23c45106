"""The loop behind `jaxrefit run`: sample, learn, publish, pull, compare.

This process is the driver. It holds no weights and never imports JAX. Samples pass through it as
JSON, while weights go from the trainer to the rollout through the store alone.
"""

import contextlib
import json
import shlex
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxrefit as jr

from .architecture import read_architecture
from .config import Metrics, Model, RunConfig
from .hub import model_directory
from .workers import Workers

Batch = dict[str, Any]  # What `Rollout.finish_sampling` returns.
Record = dict[str, Any]  # The metrics of one step, by name.

# A saved batch is sampled again if one of these has changed.
_KEYS_OF_A_BATCH = ("lag", "task.", "sampling.", "evaluation.file", "evaluation.prompts")
_WIDTHS = {
    **{"step": 4, "version": 7, "reward": 6, "groups": 6, "kl": 7, "held-out": 8},
    **{"rerouted": 8, "gap": 7, "changed": 8, "sent": 9, "/dense": 8, "publish": 8, "pull": 7},
}


def run(config: RunConfig) -> None:
    """Runs GRPO in a trainer process and a rollout process, and prints a line for each step.

    Raises:
        RefitError: A process died, or the two sides' weights differ after some step.
    """
    start = time.perf_counter()
    _say(f"model    {config.model.name or 'random'}, {_served_form(config)}")
    if config.model.name is not None:
        # Download once, here, rather than in both workers.
        chat = config.task.file is not None and config.task.chat_template
        directory = model_directory(config.model.name, chat=chat, check=read_architecture)
        config = config.model_copy(update={"model": Model(name=str(directory.absolute()))})
    has_experts = config.model.architecture().num_local_experts > 0
    if config.routing is not None and not has_experts:
        raise jr.RefitError(
            "routing: expected a model with experts, found a dense one. Remove the section."
        )

    with contextlib.closing(_MetricsWriter(config.metrics)) as writer, _started(config) as workers:
        first, batch = _resume(workers, config)
        table = _Table(config, has_experts)
        record = _refit(workers, first)
        if first == 0:
            record |= _evaluate(workers, config, first)
            writer.write(record)
        table.add(record)

        for step in range(first + 1, config.steps + 1):
            step_start = time.perf_counter()
            if batch is None:
                batch = workers.call("rollout", "sample", step=step)
            # A last checkpoint holds the next batch too, so that the run can be extended exactly.
            if config.lag and (step < config.steps or config.checkpoint is not None):
                record, batch = _overlapped_step(workers, step, batch)
            else:
                record, batch = _learn(workers, step, batch) | _refit(workers, step), None
            record |= _evaluate(workers, config, step)
            record["step_seconds"] = time.perf_counter() - step_start
            writer.write(record)
            table.add(record)
            is_last = step == config.steps
            if config.checkpoint is not None and (is_last or step % config.checkpoint.every == 0):
                workers.call("trainer", "save", step=step, next_batch=batch, wait=is_last)

    table.summarize(time.perf_counter() - start)
    if config.routing is not None and config.routing.trace is not None:
        _say(f"Check the routes with: jaxrefit check-trace {shlex.quote(config.routing.trace)}")


def _learn(workers: Workers, step: int, batch: Batch) -> Record:
    keys = None
    if "routes" in batch:
        traced = {name: batch[name] for name in ("tokens", "mask", "routes")}
        keys = workers.call("rollout", "trace", step=step, **traced)
    new_tokens = len(batch["logprobs"][0])
    return {
        "step": step,
        "reward": statistics.mean(map(statistics.mean, batch["rewards"])),
        **workers.call("trainer", "learn", batch=batch, keys=keys),
        "completion_tokens": statistics.fmean(sum(row[-new_tokens:]) for row in batch["mask"]),
        "sample_version": batch["sample_version"],
        "sample_seconds": batch["sample_seconds"],
    }


def _refit(workers: Workers, step: int) -> Record:
    published = workers.call("trainer", "publish", step=step)
    return {"step": step} | published | _pull(workers, published["version"])


def _overlapped_step(workers: Workers, step: int, batch: Batch) -> tuple[Record, Batch]:
    """Learns, uploads and downloads while the rollout generates the next batch on older weights."""
    workers.call("rollout", "start_sampling", step=step + 1)
    learned = _learn(workers, step, batch)
    workers.call("trainer", "start_publishing", step=step)
    expected = workers.call("trainer", "fingerprint")  # The upload goes on meanwhile.
    published = workers.call("trainer", "finish_publishing")
    workers.call("rollout", "prefetch", version=published["version"])
    next_batch = workers.call("rollout", "finish_sampling")
    return learned | published | _pull(workers, published["version"], expected), next_batch


def _pull(workers: Workers, version: int, expected: str | None = None) -> Record:
    """Has the rollout pull, and hashes both sides, unless the trainer's hash is already known."""
    pulled = workers.call("rollout", "pull", version=version)
    if expected is None:
        hashes = workers.call_all("fingerprint")
    else:
        hashes = {"trainer": expected, "rollout": workers.call("rollout", "fingerprint")}
    return pulled | {"trainer_sha256": hashes["trainer"], "rollout_sha256": hashes["rollout"]}


def _evaluate(workers: Workers, config: RunConfig, step: int) -> Record:
    if config.evaluation is None or (step % config.evaluation.every and step < config.steps):
        return {}
    return workers.call("rollout", "evaluate")


def _resume(workers: Workers, config: RunConfig) -> tuple[int, Batch | None]:
    """Returns the last step that is done, and the next step's batch if it is already sampled."""
    if config.checkpoint is None:
        return 0, None
    resumed, directory = workers.call("trainer", "resume"), config.checkpoint.directory
    step, changed = resumed["step"], resumed["changed"]
    if step > config.steps:
        raise jr.RefitError(
            f"steps: expected at least {step}, the newest checkpoint in {directory}, found "
            f"{config.steps}. Raise it, or choose another checkpoint.directory."
        )
    if step:
        note = f" Changed since: {', '.join(changed)}." if changed else ""
        _say(f"Resumed from step {step} in {directory}.{note}\n")
    is_stale = any(key.startswith(_KEYS_OF_A_BATCH) for key in changed)
    return step, None if is_stale else resumed["next_batch"]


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


def _served_form(config: RunConfig) -> str:
    form = f"served in {config.refit.dtype}"
    if config.quantize is not None:
        form += f" and {config.quantize.method}"
        form += " (fake-quantized in training)" if config.quantize.fake else ""
    if config.lora is not None:
        form += f", with adapters of rank {config.lora.rank}"
        form += "" if config.sends_adapters else " folded in"
    return form


class _Table:
    """Prints a line for each step, and ends the run if the two sides differ."""

    def __init__(self, config: RunConfig, has_experts: bool) -> None:
        self._config = config
        self._records: list[Record] = []
        shown = {"kl": config.training.kl > 0, "held-out": config.evaluation is not None}
        shown |= {"rerouted": has_experts, "gap": has_experts}
        self._columns = [name for name in _WIDTHS if shown.get(name, True)]
        self._print({name: name for name in self._columns}, "sha256")

    def add(self, record: Record) -> None:
        def cell(name: str, form: str) -> str:
            return form.format(record[name]) if name in record else "-"

        self._records.append(record)
        cells = {
            "step": cell("step", "{}"),
            "version": cell("version", "{}"),
            "reward": cell("reward", "{:.3f}"),
            "groups": cell("varied_groups", f"{{}}/{self._config.sampling.prompts}"),
            "kl": cell("kl", "{:.5f}"),
            "held-out": cell("held_out_reward", "{:.3f}"),
            "rerouted": cell("rerouted", "{:.2%}"),
            "gap": cell("logprob_gap", "{:.5f}"),
            "changed": "whole" if record["kind"] == "anchor" else cell("changed", "{:.3%}"),
            "sent": _size(record["sent_bytes"]),
            "/dense": f"{record['sent_bytes'] / record['dense_bytes']:.3%}",
            "publish": cell("publish_seconds", "{:.2f} s"),
            "pull": cell("pull_seconds", "{:.2f} s"),
        }
        expected, found = record["trainer_sha256"], record["rollout_sha256"]
        self._print(cells, f"{found[:8]} {'agrees' if found == expected else 'DIFFERS'}")
        if found != expected:
            raise jr.RefitError(
                f"step {record['step']}, version {record['version']}: the rollout's weights are "
                f"not the trainer's. Expected SHA-256 {expected}, found {found}."
            )

    def summarize(self, seconds: float) -> None:
        first, *steps = self._records
        if not steps:
            last = first["step"]
            _say(f"\nThe run had already finished at step {last}. Raise `steps` to train on.")
            return
        sent, dense = (sum(step[name] for step in steps) for name in ("sent_bytes", "dense_bytes"))
        summary = (
            f"\nBit-identical at step {steps[-1]['step']} and at every step before it, in "
            f"{seconds:.0f} s. After step {first['step']}, sent {_size(sent)} against "
            f"{_size(dense)} dense. Reward went from {steps[0]['reward']:.3f} to "
            f"{steps[-1]['reward']:.3f}."
        )
        held_out = [x["held_out_reward"] for x in self._records if "held_out_reward" in x]
        if len(held_out) > 1:
            summary += f" Held-out reward went from {held_out[0]:.3f} to {held_out[-1]:.3f}."
        _say(summary)

    def _print(self, cells: dict[str, str], sha256: str) -> None:
        _say(f"{' '.join(cells[name].rjust(_WIDTHS[name]) for name in self._columns)}  {sha256}")


class _MetricsWriter:
    """Appends each step's record to a JSON Lines file and to TensorBoard, if asked."""

    def __init__(self, metrics: Metrics) -> None:
        self._file = None if metrics.file is None else Path(metrics.file)
        self._tensorboard = None
        self._append("")  # A path that cannot be written fails now, before any training.
        if metrics.tensorboard is None:
            return
        try:
            from tensorboardX import SummaryWriter

            self._tensorboard = SummaryWriter(metrics.tensorboard, flush_secs=5)
        except ImportError as error:
            raise jr.RefitError(
                f"metrics.tensorboard: it needs tensorboardX, which cannot be imported ({error}). "
                "Install it with: pip install 'jaxrefit[tensorboard]'"
            ) from error
        except OSError as error:
            raise jr.RefitError(
                f"metrics.tensorboard: cannot write in {metrics.tensorboard}: {error.strerror}"
            ) from error

    def write(self, record: Record) -> None:
        self._append(json.dumps(record) + "\n")
        if self._tensorboard is not None:
            for name, value in record.items():
                if name != "step" and not isinstance(value, str):
                    self._tensorboard.add_scalar(name, value, record["step"])

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()

    def _append(self, text: str) -> None:
        if self._file is None:
            return
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as stream:
                stream.write(text)
        except OSError as error:
            raise jr.RefitError(
                f"metrics.file: cannot write {self._file}: {error.strerror}"
            ) from error


def _size(count: int) -> str:
    scale, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / scale:.1f} {unit}"


def _say(line: str) -> None:
    print(line, flush=True)
