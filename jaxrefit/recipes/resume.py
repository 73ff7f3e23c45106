"""Saves what a run needs to go on, and reads it back.

That is the trained variables, the optimizer's state, the seed and the step. Prompts and samples
are functions of the last two, so those are the whole RNG state and the position in the data.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import jaxrefit as jr

from .config import RunConfig

_FORMAT = 1  # Of what the recipe puts in a checkpoint.
_BASE = "the digest of the starting weights"
# With another value for one of these, the saved state belongs to another run.
_FIXED = (_BASE, "seed", "model.random", "lora.rank", "lora.alpha", "lora.pattern")
_IMPLIED = {"refit.codec": "fast"}  # Keys that a checkpoint of this format may lack.


class Checkpoints:
    """The checkpoints of one run. `base_digest` is that of the model that it started from."""

    def __init__(self, config: RunConfig, base_digest: str) -> None:
        assert config.checkpoint is not None
        self._directory = config.checkpoint.directory
        self._checkpointer = jr.Checkpointer(self._directory, keep=config.checkpoint.keep)
        try:  # Now, rather than after hours of training.
            Path(self._directory).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._directory).close()
        except OSError as error:
            raise jr.RefitError(
                f"checkpoint.directory: cannot write in {self._directory}: {error.strerror}"
            ) from error
        # A model's name may be a path, which can differ between machines.
        settings = config.model_dump(mode="json", exclude={"model": {"name"}})
        self._settings = dict(_flattened(settings)) | {_BASE: base_digest}

    def latest(self) -> int | None:
        return self._checkpointer.latest_step()

    def save(self, step: int, state: Any) -> None:
        """Writes in the background. The caller may donate `state` once this returns."""
        settings = json.dumps(self._settings)
        self._checkpointer.save(step, {"format": _FORMAT, "settings": settings, "state": state})

    def wait(self) -> None:
        self._checkpointer.wait()

    def changed_keys(self, step: int) -> list[str]:
        """The keys that had other values at `step`. It raises if that was another run."""
        header = {"format": 0, "settings": ""}
        stored = self._checkpointer.load(header, step=step, strict="ignore_all")
        if stored["format"] != _FORMAT:
            found = f"format {stored['format']}" if stored["format"] else "something else"
            raise jr.RefitError(
                f"{self._directory}: step {step}: expected a checkpoint of `jaxrefit run` in "
                f"format {_FORMAT}, found {found}. Choose another checkpoint.directory."
            )
        old, new = _IMPLIED | json.loads(stored["settings"]), self._settings
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        for key in sorted(changed, key=lambda key: key == _BASE):  # A key says more than a digest.
            if key.startswith(_FIXED):
                raise jr.RefitError(
                    f"{self._directory}: step {step} is of another run. {key}: it has "
                    f"{json.dumps(old.get(key))}, and this config gives {json.dumps(new.get(key))}"
                    ". Restore the setting to resume, or choose another checkpoint.directory."
                )
        return changed

    def replace(self, step: int, state: Any) -> Any:
        """Returns the state of `step`, sharded like `state`, whose arrays it frees first."""

        def vacate(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            shape = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
            leaf.delete()
            return shape

        target = {"format": 0, "settings": "", "state": jax.tree.map(vacate, state)}
        return self._checkpointer.load(target, step=step)["state"]


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            # Variables for a process may hold secrets, which have no place in a checkpoint.
            yield from () if key == "env" else _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value
