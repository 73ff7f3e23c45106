"""The versions in a store: where each object lives, and how it is written and read."""

import contextlib
import re
import uuid
from collections.abc import Iterable

from jaxrefit.core.errors import CorruptError, StoreError
from jaxrefit.core.schema import Schema
from jaxrefit.delta import container, index
from jaxrefit.delta.spool import Spool
from jaxrefit.delta.tiles import Tile
from jaxrefit.sync.manifest import Anchor, Manifest, Part
from jaxrefit.sync.store import Store

_NUMBERED = re.compile(r"\w+/([0-9]{12})\.safetensors")


class Chain:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.name = store.name
        self._head: int | None = None
        self._claim = b""

    def head(self) -> int | None:
        """The newest version, or None in an empty store."""
        head = self._highest("versions", self._head - 1) if self._head else None
        self._head = self._highest("versions") if head is None else head
        return self._head

    def claim_epoch(self) -> int:
        last = self._highest("epochs")
        epoch = 0 if last is None else last + 1
        self._claim = container.write("epoch", {"publisher": uuid.uuid4().hex})
        while not self._commit(_key("epochs", epoch), self._claim):
            epoch += 1
        return epoch

    def is_superseded(self, epoch: int) -> bool:
        """Whether a later epoch exists, or the claim is gone because the store was cleared."""
        own, later = (self._store.read(_key("epochs", n)) for n in (epoch, epoch + 1))
        return own != self._claim or later is not None

    def commit(self, version: int, manifest: bytes) -> bool:
        """Makes a version exist. Returns False if another manifest has its number."""
        return self._commit(_key("versions", version), manifest)

    def attach(self, version: int, anchor: bytes) -> bool:
        return self._commit(_key("anchors", version), anchor)

    def manifest(self, version: int) -> Manifest:
        key = _key("versions", version)
        manifest = Manifest.from_bytes(self._require(key), self._describe(key))
        if manifest.version != version:
            raise CorruptError(f"{self._describe(key)} holds version {manifest.version} instead.")
        return manifest

    def manifest_checksum(self, version: int) -> str:
        """Does not open the manifest, so that a new publisher can follow a damaged one."""
        return container.checksum(self._require(_key("versions", version)))

    def anchor(self, version: int, manifest_checksum: str) -> Anchor | None:
        key = _key("anchors", version)
        if (file := self._store.read(key)) is None:
            return None
        anchor = Anchor.from_bytes(file, self._describe(key))
        if anchor.manifest != manifest_checksum:
            raise CorruptError(f"{self._describe(key)} belongs to another run's version {version}.")
        return anchor

    def write_parts(self, version: int, tiles: Iterable[Tile], limit: int) -> tuple[Part, ...]:
        """Writes tiles as they come, in parts of about ``limit`` bytes with names of their own."""
        parts: list[Part] = []
        pending: list[Tile] = []
        writer, size = uuid.uuid4().hex, 0

        def flush() -> None:
            name = f"{version:012d}-{writer}-{len(parts):05d}.safetensors"
            file = index.write_tiles("part", {}, pending)
            pending.clear()
            if not self._commit(f"parts/{name}", file):
                raise StoreError(f"{self._describe(f'parts/{name}')} holds another writer's data.")
            parts.append(Part.of(name, file))

        for tile in tiles:
            if pending and size + tile.size > limit:
                flush()
                size = 0
            pending.append(tile)
            size += tile.size
        if pending:
            flush()
        return tuple(parts)

    def read_tiles(self, parts: Iterable[Part], schema: Schema, spool: Spool) -> list[Tile]:
        """Fetches and checks parts, one at a time, and leaves their bytes in ``spool``."""
        tiles = []
        for part in parts:
            key = f"parts/{part.name}"
            data, name = self._require(key), self._describe(key)
            file = container.read("part", data, name)
            if container.checksum(data) != part.checksum:
                raise CorruptError(f"{name} is sound, but is not the part that its manifest names.")
            with index.parsing(name):
                # Copied, or one small tile would keep its whole part in memory.
                tiles += index.read_tiles(file, schema, lambda tile: spool.keep(tile.copy()))
        return tiles

    def _commit(self, key: str, data: bytes) -> bool:
        if created := self._create(key, data):
            self._store.flush(key)
        return created

    def _create(self, key: str, data: bytes) -> bool:
        # A write that timed out may have landed, and a retried one may collide with itself.
        try:
            return self._store.create(key, data) or self._store.read(key) == data
        except StoreError:
            with contextlib.suppress(StoreError):
                if self._store.read(key) == data:
                    return True
            raise

    def _highest(self, folder: str, after: int | None = None) -> int | None:
        keys = self._store.keys(folder, None if after is None else _key(folder, after))
        return max((int(m[1]) for key in keys if (m := _NUMBERED.fullmatch(key))), default=None)

    def _require(self, key: str) -> bytes:
        if (data := self._store.read(key)) is None:
            raise CorruptError(
                f"{self._describe(key)} is missing. A later anchor gives a way around it: "
                "publish again, and then call Publisher.anchor()."
            )
        return data

    def _describe(self, key: str) -> str:
        return f"{key} in {self.name}"


def _key(folder: str, number: int) -> str:
    return f"{folder}/{number:012d}.safetensors"
