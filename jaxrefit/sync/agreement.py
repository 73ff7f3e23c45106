"""How a publisher's processes agree that their next version is a delta, or why it is not."""

from typing import Any

from jaxrefit.core.errors import InputError
from jaxrefit.core.group import PLACEMENT, Group

# Why a version has no delta.
FIRST = "it is this publisher's first"
MOVED = "the shards moved between processes"
INTERRUPTED = "an earlier publish was cut short"
UNSOUND = "a check of the baseline failed"
NO_BASE = "the store no longer ends with the last version"


def reason_for_anchor(
    group: Group, *, placement: str, step: Any, base: str | None, own_reason: str
) -> str | None:
    """Why the processes cannot make a delta together, or None if they can. Each must call this.

    Args:
        placement: Where this process sees the shards lie. All must see the same.
        step: That of this process's metadata. All must have the same.
        base: The checksum of the version that this process has a baseline of, or None.
        own_reason: Why it has no baseline, if it has none.
    """

    def decide(positions: list[dict[str, Any]]) -> str | None:
        group.same(PLACEMENT, [position["placement"] for position in positions])
        if not group.alone:
            steps = [position["step"] for position in positions]
            _check_steps(dict(zip(group.processes, steps, strict=True)))
        for position in positions:
            if position["base"] is None:
                return position["reason"]
        bases = {position["base"] for position in positions}
        return INTERRUPTED if len(bases) > 1 else None

    own = {"placement": placement, "step": step, "base": base, "reason": own_reason}
    return group.run_on_leader("publish", own, decide)


def _check_steps(steps: dict[int, Any]) -> None:
    """The processes' calls pair up by their order, so only the step shows that one skipped some."""
    first = min(steps)
    for process, step in steps.items():
        if step is None:
            raise InputError(
                "metadata['step']: expected one, since the weights span processes, found none in "
                f"process {process}. Without it, a skipped publish could mix the shards of two "
                "steps. Pass metadata={'step': step} in every process."
            )
        if step != steps[first]:
            raise InputError(
                f"metadata['step']: expected the same in every process, found {steps[first]!r} "
                f"in process {first} and {step!r} in process {process}. One of them skipped a "
                "publish, so nothing was written. Publish the same steps in every process."
            )
