"""Which version of a store a server should hold."""

from typing import NamedTuple, Self

from jaxrefit.store.chain import Chain
from jaxrefit.store.records import Manifest


class Target(NamedTuple):
    """A version, with its manifest's checksum and its count of NaN and infinite weights, if known.

    A store that was cleared or restored gives an old number to new weights, so the number alone
    cannot tell whether a server is current.
    """

    version: int
    checksum: str | None
    non_finite: int | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(manifest.version, manifest.checksum, manifest.non_finite)

    def matches(self, version: int | None, checksum: str | None) -> bool:
        return version == self.version and self.checksum in (None, checksum)


class SoundVersions:
    """Finds the version to serve in place of one that has too many NaN or infinite weights."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._found: dict[tuple[Target, int], Target | None] = {}

    def newest(self, head: Target, most_non_finite: int) -> Target | None:
        """The last version up to ``head`` with at most so many, or None if the store has none."""
        found: Target | None = head
        while found is not None and (found.non_finite or 0) > most_non_finite:
            if (found, most_non_finite) in self._found:
                found = self._found[found, most_non_finite]
            elif found.version > self._chain.oldest():
                found = Target.of(self._chain.manifest(found.version - 1))
            else:
                found = None
        if found != head:
            self._found[head, most_non_finite] = found
        return found
