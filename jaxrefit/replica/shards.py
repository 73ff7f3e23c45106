"""What an update needs of some weights, wherever they lie."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from jaxrefit.core.boxes import Box
from jaxrefit.replica.partition import Grid
from jaxrefit.replica.whole import WholeLeaves
from jaxrefit.wire.layout import Layout
from jaxrefit.wire.tables import Table


class Addable(Protocol):
    """Weights to which changes can be added. A publisher's baseline needs no more than this."""

    @property
    def layout(self) -> Layout:
        """The shards that this process holds."""

    def add(self, tables: Sequence[Table]) -> None:
        """Adds changes to the words, and returns when they are written."""


class Shards(Addable, Protocol):
    """One process's share of some weights. It never talks to the other processes.

    ``replica.host.HostShards`` holds NumPy arrays of its own, and ``delta.shards.ArrayShards`` the
    leaves of a caller's tree.

    Attributes:
        sums: uint32 ``[shards, 2]``, the digest's sums of each shard. An update keeps them current.
    """

    sums: np.ndarray

    @property
    def is_blank(self) -> bool:
        """Whether some shards have no words yet, so that only an anchor can follow."""

    def recount(self) -> None:
        """Takes ``sums`` from the words themselves."""

    def check(self, tables: Sequence[Table]) -> np.ndarray:
        """What some changes would add to ``sums``. It writes no word."""

    def stage(self, whole: WholeLeaves) -> np.ndarray:
        """The sums that some whole leaves have, in the rows of their shards.

        It overwrites no version, but may decode the leaves to where ``put`` will find them.
        """

    def put(self, whole: WholeLeaves, sums: np.ndarray) -> None:
        """Writes the leaves that ``stage`` was last given, and for which it returned ``sums``."""

    def writing(self) -> AbstractContextManager[None]:
        """Surrounds all the calls of ``add`` and ``put`` that make up one update."""

    def read_box(self, leaf: int, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        """See ``ReadBox``. Any thread may call it."""

    def grid(self, leaf: int) -> Grid | None:
        """Which processes hold which words of a leaf, or None if this is the only process."""
