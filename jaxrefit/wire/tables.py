"""Tables, the one form in which changes pass between the codec and the weights."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxrefit.core.boxes import address_of


@dataclasses.dataclass(eq=False)
class Table:
    """Changes to some shards whose words have one dtype. A *run* is consecutive changes to one.

    All the arrays are C-contiguous.

    Attributes:
        shards: int64 ``[runs]``, the number of each run's shard in a ``Layout``.
        starts: int64 ``[runs]``, the first entry of each run in the arrays below.
        ends: int64 ``[runs]``. Entries that lie in no run mean nothing.
        indices: The row-major index of each change in its shard. They rise within a run.
        diffs: Each new word minus the old one, wrapped around.
        words: Each new word. Only shards in host memory give these, since they have read them.
    """

    shards: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    indices: np.ndarray
    diffs: np.ndarray
    words: np.ndarray | None = None

    @classmethod
    def end_to_end(
        cls, shards: np.ndarray, ends: np.ndarray, indices: np.ndarray, diffs: np.ndarray
    ) -> "Table":
        """A table in which each run begins where the last one ended."""
        starts = np.zeros_like(ends)
        starts[1:] = ends[:-1]
        return cls(shards, starts, ends, indices, diffs)

    @property
    def counts(self) -> np.ndarray:
        """The changes in each run."""
        return self.ends - self.starts

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.diffs.nbytes

    def only(self, is_wanted: np.ndarray) -> "Table":
        """The runs that a mask selects, in the same memory."""
        if is_wanted.all():
            return self
        return dataclasses.replace(
            self,
            shards=self.shards[is_wanted],
            starts=self.starts[is_wanted],
            ends=self.ends[is_wanted],
        )


class Runs(NamedTuple):
    """The runs of some tables, sorted by shard, for a loop that copies them from where they lie.

    Attributes:
        shards: int64 ``[runs]``. One shard's runs keep the order of their tables.
        counts: int64 ``[runs]``, the changes in each.
        index_addresses: int64 ``[runs]``, the address of each run's first index.
        value_addresses: int64 ``[runs]``, that of its first diff, or of its first new word.
        tables: What keeps that memory alive.
    """

    shards: np.ndarray
    counts: np.ndarray
    index_addresses: np.ndarray
    value_addresses: np.ndarray
    tables: Sequence[Table]

    @classmethod
    def of(cls, tables: Sequence[Table], values: Literal["diffs", "words"]) -> "Runs":
        """It takes at least one table."""
        columns = []
        for table in tables:
            own_values = getattr(table, values)
            index_addresses = address_of(table.indices) + table.starts * table.indices.itemsize
            value_addresses = address_of(own_values) + table.starts * own_values.itemsize
            columns.append((table.shards, table.counts, index_addresses, value_addresses))
        joined = np.concatenate(columns, axis=1)
        order = np.argsort(joined[0], kind="stable")
        shards, counts, index_addresses, value_addresses = joined.take(order, axis=1)
        return cls(shards, counts, index_addresses, value_addresses, tables)
