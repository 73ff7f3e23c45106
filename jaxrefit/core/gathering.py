"""A group of processes that have no ``jax.distributed``, and talk through an all-gather."""

import contextlib
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jaxrefit.core.errors import InputError, PeerError
from jaxrefit.core.group import Codec, Group, deserialize_error

T = TypeVar("T")
AllGather = Callable[[bytes], Sequence[bytes]]


class GatheringGroup(Group):
    """The processes that ``all_gather`` joins. Making one is itself a call that all must make.

    All the processes must gather the same number of times. So one that fails gathers once more, to
    send its error, and the others receive that in place of its next message.
    """

    def __init__(self, all_gather: AllGather) -> None:
        self._all_gather = all_gather
        self._has_received_error = False
        self._lost_contact: Exception | None = None
        own = uuid.uuid4().bytes
        everyone = all_gather(own)
        if not isinstance(everyone, list | tuple) or everyone.count(own) != 1:
            raise InputError(
                "all_gather: expected it to return a list of every process's bytes, in the same "
                f"order everywhere, found {everyone!r:.80}."
            )
        super().__init__()  # With no processes, it leaves jax.distributed's service alone.
        self.me = everyone.index(own)
        self.processes, self.alone = tuple(range(len(everyone))), False
        self.is_leader = self.me == 0

    def begin(self) -> None:
        """The gathers keep the processes in step, so a call needs no number."""

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not self._has_received_error:
                with contextlib.suppress(PeerError):
                    self._gather({"error": self.describe(error)})
            raise
        finally:
            self._has_received_error = False

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        with self.reporting():
            yield
            self._exchange("attempt", None)  # In which to hear of a failure after the last step.

    def run_on_leader(
        self,
        what: str,
        value: Any,
        choose: Callable[[list[Any]], T],
        codec: Codec[T] | None = None,
        *,
        after_long_work: bool = False,
    ) -> T:
        """Any timeout is that of ``all_gather``, so ``after_long_work`` makes no difference."""
        values = self._exchange(what, value)
        if not self.is_leader:
            chosen = self._exchange(what, None)[0]
            return chosen if codec is None else codec[1](chosen)
        result = choose(values)
        self._exchange(what, result if codec is None else codec[0](result))
        return result

    def _exchange(self, what: str, value: Any) -> list[Any]:
        messages = self._gather({"what": what, "value": value})
        errors = [message["error"] for message in messages if "error" in message]
        steps = sorted({message["what"] for message in messages if "what" in message})
        self._has_received_error = bool(errors) or len(steps) > 1
        if errors:
            raise deserialize_error(errors[0])
        if len(steps) > 1:
            raise PeerError(
                f"The processes are at different steps, {steps}. Make the same calls in every "
                "process, in the same order."
            )
        return [message["value"] for message in messages]

    def _gather(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        if self._lost_contact is None:
            data = json.dumps(message).encode()
            try:
                return [json.loads(text) for text in self._all_gather(data)]
            except Exception as error:  # From here the processes may be out of step for good.
                self._lost_contact = error
        raise PeerError(
            f"all_gather failed: {self._lost_contact!r}. Make a new subscriber in every process."
        ) from self._lost_contact
