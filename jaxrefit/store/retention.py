"""Which of a store's objects may go: old versions with ``keep``, and otherwise spare anchors."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from jaxrefit.core.errors import CorruptError
from jaxrefit.store.backends import READS_AT_ONCE
from jaxrefit.store.chain import Chain
from jaxrefit.store.records import Anchor, Manifest, Parts, numbered_key

# Retention deletes only names that jaxrefit makes. A killed write leaves one with '#'.
_OUR_PART = re.compile(r"parts/([0-9]{12})-[0-9a-f]{32}-[0-9]+\.safetensors(#[0-9]+)?")

_RECENT_ANCHORS = 2
_THINNING = 4  # Each older anchor that stays stands for a span that is so many times as long.


class Retention:
    """Keeps the last few anchors, and every version from the first of them on."""

    def __init__(self, chain: Chain, keep: int) -> None:
        self._chain = chain
        self._keep = keep
        self._manifests: dict[int, Manifest | None] = {}  # Each is read only once.

    def forget(self) -> None:
        """For when the store has been restored, and its numbers may mean other versions."""
        self._manifests = {}

    def plan(self, oldest: int, head: int, clear_next: bool) -> tuple[int, list[str]]:
        """The new oldest version, and the keys to delete, in a safe order.

        Parts of versions after ``head`` may yet be committed, so they stay, except for the next
        version's with ``clear_next``. So do those of a kept version whose manifest is unreadable.
        """
        chain = self._chain
        sizes = chain.store.sizes("parts")
        versions, anchors = chain.store.together(
            *(functools.partial(chain.numbers, folder) for folder in ("versions", "anchors"))
        )
        manifests = self._sound_manifests([n for n in versions if oldest <= n <= head])
        used: set[str] = set()
        settled = {head + 1} if clear_next and head + 1 not in versions else set()
        anchored = set(anchors)
        complete_anchors = 0
        for manifest in reversed(manifests):
            settled.add(manifest.version)
            has_whole = manifest.is_whole or manifest.version in anchored
            whole = _unless_damaged(chain.whole_parts, manifest) if has_whole else None
            used.update(part.key for part in (*manifest.parts, *(whole or ())))
            if whole is not None and _are_stored(whole, sizes):
                complete_anchors += 1
            if complete_anchors == self._keep:
                oldest = manifest.version
                break

        garbage = [numbered_key("versions", n) for n in versions if n < oldest]
        garbage += [numbered_key("anchors", n) for n in anchors if n < oldest]
        for key in sorted(sizes.keys() - used):
            match = _OUR_PART.fullmatch(key)
            if match and (int(match[1]) < oldest or int(match[1]) in settled):
                garbage.append(key)
        return oldest, garbage

    def _sound_manifests(self, versions: list[int]) -> list[Manifest]:
        new = [version for version in versions if version not in self._manifests]
        known = self._manifests | _read_all(self._chain, self._chain.manifest, new)
        self._manifests = {version: known[version] for version in versions}
        return [manifest for manifest in self._manifests.values() if manifest is not None]


def spare_anchors(chain: Chain, period: int, pinned: Collection[int]) -> list[str]:
    """The keys of the periodic anchors that may go, and of their parts, in a safe order.

    The newest stay, and older ones at growing distances. So does one that is the only way to its
    version, as after the loss of a delta, and so do those of the ``pinned`` versions.
    """
    anchors: dict[int, Anchor | None] = _read_all(chain, chain.anchor, chain.numbers("anchors"))
    periodic = {n: anchor for n, anchor in anchors.items() if anchor and anchor.is_periodic}
    unwanted = periodic.keys() - _wanted(list(periodic), period) - set(pinned)
    if not unwanted:
        return []

    sizes = chain.store.sizes("parts")
    records = []
    named: dict[int, set[str]] = {}  # For the versions on the ways, the parts that must stay.
    for version in sorted(unwanted):
        del anchors[version]
        way = _way_to(chain, version, anchors, sizes)
        if way is None:
            anchors[version] = periodic[version]
            continue
        records.append(numbered_key("anchors", version))
        for manifest in way:
            if manifest.version not in anchors:
                named[manifest.version] = {part.key for part in manifest.parts}

    # With the anchors' parts go those that a failed attempt or a failed deletion has left.
    parts = []
    for match in filter(None, map(_OUR_PART.fullmatch, sorted(sizes))):
        version = int(match[1])
        if version in named and match[0] not in named[version]:
            parts.append(match[0])
    return records + parts


def _wanted(versions: list[int], period: int) -> set[int]:
    """The newest anchors, and the newest at a multiple of 4 periods, of 16 periods, and so on."""
    wanted = set(versions[-_RECENT_ANCHORS:])
    span = _THINNING
    while versions and span <= versions[-1] // period:
        multiples = [version for version in versions if version // period % span == 0]
        wanted.update(multiples[-1:])
        span *= _THINNING
    return wanted


def _way_to(
    chain: Chain, version: int, anchors: Mapping[int, Anchor | None], sizes: Mapping[str, int]
) -> list[Manifest] | None:
    """The manifests from a version back to whole weights, or None if any object is missing."""
    way: list[Manifest] = []
    for newest in range(version, -1, -READS_AT_ONCE):
        some = range(newest, max(newest - READS_AT_ONCE, -1), -1)
        for manifest in _read_all(chain, chain.manifest, some).values():
            if manifest is None or (way and not way[-1].follows(manifest)):
                return None
            way.append(manifest)
            anchor = anchors.get(manifest.version)
            if anchor and anchor.manifest == manifest.checksum and _are_stored(anchor.parts, sizes):
                return way
            if not _are_stored(manifest.parts, sizes):
                return None
            if manifest.is_whole:
                return way
    return None


def _are_stored(parts: Parts, sizes: Mapping[str, int]) -> bool:
    return all(sizes.get(part.key) == part.size for part in parts)


def _read_all(chain: Chain, read: Callable[[int], Any], versions: Iterable[int]) -> dict[int, Any]:
    """The record of each version, or None for one that is missing or damaged."""
    reads = {version: functools.partial(_unless_damaged, read, version) for version in versions}
    return dict(zip(reads, chain.store.together(*reads.values()), strict=True))


def _unless_damaged(read: Callable[[Any], Any], argument: object) -> Any:
    try:
        return read(argument)
    except CorruptError:
        return None
