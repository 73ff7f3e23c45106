"""Weights that some processes hold together, and how those agree on a digest before any writes."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from jaxrefit.core.errors import CorruptError
from jaxrefit.core.group import PLACEMENT, Group
from jaxrefit.replica.segments import add_class_counts
from jaxrefit.replica.shards import Shards
from jaxrefit.replica.update import Update
from jaxrefit.store.parts import Needs
from jaxrefit.wire.digest import combine
from jaxrefit.wire.tiles import Tile

AnyShards = TypeVar("AnyShards", bound=Shards)


class Replica(Generic[AnyShards]):
    """This process's ``shards`` of some weights. Making it, and each method, is a step of a group.

    Args:
        group: The processes that hold the weights. None is this one alone.
        placement: A fingerprint of who holds what, on which they must agree.

    Attributes:
        digest: That of the weights in all the processes, or None if some shards have no words. If
            two copies of the same words differ, it is that of no version.
        leaf_sums: uint32 ``[leaves, 2]``, which are equal for two leaves with equal bits.
    """

    digest: str | None
    leaf_sums: np.ndarray

    def __init__(self, shards: AnyShards, group: Group | None = None, placement: str = "") -> None:
        self.shards = shards
        self._group = group or Group()
        self._placement = placement
        self._agree()

    @property
    def needs(self) -> Needs:
        """The boxes to download, if other processes hold the rest."""
        return None if len(self._group.processes) < 2 else self.shards.layout.frames_by_leaf

    def recount(self) -> None:
        """Takes the digest from the words themselves, and not from the changes so far."""
        self.shards.recount()
        self._agree()

    def apply(self, tiles: Sequence[Tile], digest: str, *, is_anchor: bool = False) -> None:
        """Writes tiles, once it has shown that they lead to ``digest``.

        Raises:
            CorruptError: If they do not. Weights that are a version are then left as they were.
        """
        update = Update(self.shards, tiles, self._group.me, is_anchor=is_anchor)
        leaf_sums = self._check(update)
        found = combine(self.shards.layout.schema, leaf_sums)
        if found != digest:
            raise CorruptError(
                f"The update should give the digest {digest}, but would give {found}. Its "
                "sender's baseline was wrong: publish the weights with a new Publisher."
            )
        update.write()
        self.digest = digest
        self.leaf_sums = leaf_sums

    def _agree(self) -> None:
        def add_up(states: list[dict[str, Any]]) -> str | None:
            self._group.same(PLACEMENT, [state["placement"] for state in states])
            sums = [state["sums"] for state in states]
            return None if None in sums else _add(sums)

        shards = self.shards
        own = None if shards.is_blank else self._share_of(shards.sums)
        state = {"placement": self._placement, "sums": own}
        total = self._group.run_on_leader("weights", state, add_up)
        schema = shards.layout.schema
        self.digest = None
        self.leaf_sums = np.zeros((len(schema.leaves), 2), np.uint32)
        if total is not None:
            self.leaf_sums = _from_text(total)
            self.digest = combine(schema, self.leaf_sums)

    def _check(self, update: Update) -> np.ndarray:
        """The leaves' sums after an update, in all the processes.

        Each process sends its sums, unless it shares a ``compact`` tile with others and must send
        its class counts first. Only then does it take a second step.
        """

        def join(messages: list[Any]) -> Any:
            counts = [message for message in messages if isinstance(message, dict)]
            return add_class_counts(counts) if counts else _add(messages)

        own_counts = update.count_classes()
        own_sums = None if own_counts else self._share_of(update.check({}))
        answer = self._group.run_on_leader("check", own_counts or own_sums, join)
        if isinstance(answer, dict):
            if own_sums is None:
                own_sums = self._share_of(update.check(answer))
            answer = self._group.run_on_leader("check ranks", own_sums, _add)
        return _from_text(answer)

    def _share_of(self, sums: np.ndarray) -> str:
        return self.shards.layout.leaf_sums(sums).tobytes().hex()


def _add(texts: list[str]) -> str:
    return np.sum([_from_text(text) for text in texts], axis=0, dtype=np.uint32).tobytes().hex()


def _from_text(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), np.uint32).reshape(-1, 2)
