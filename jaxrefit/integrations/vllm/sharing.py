"""How the ranks on one host share one copy of the weights.

One of them is the *keeper*, which pulls versions into memory that the others can map. At the start
of an update it makes an *offer*: that memory, with a table of what lies where. Every rank then
fetches the offer over a Unix socket, also the ranks of other data-parallel engines.
"""

import errno
import mmap
import os
import socket
import struct
import threading
import uuid
import weakref
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from vllm.distributed import get_world_group

from jaxrefit.core.errors import RefitError
from jaxrefit.core.gathering import AllGather
from jaxrefit.integrations.vllm.loader import Box, Part
from jaxrefit.integrations.vllm.versions import Target

_MESSAGE_BYTES = 2**15
_CREDENTIALS = struct.Struct("3i")  # A process, its user and its group.


class SharedFile:
    """A file in memory, with no name, that is freed when the last process has dropped it.

    Unlike a file in ``/dev/shm``, it has no size limit of its own and cannot be left behind.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create("jaxrefit") if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)

    def allocate(self, nbytes: int) -> np.ndarray:
        """Gives the file a size, and returns its bytes."""
        os.ftruncate(self.descriptor, max(nbytes, 1))
        return self.map()

    def map(self) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)


class Span(msgspec.Struct, array_like=True):
    """Where an array lies in a shared file."""

    offset: int
    nbytes: int
    dtype: str

    def view(self, data: np.ndarray) -> torch.Tensor:
        dtype = getattr(torch, self.dtype)
        if not self.nbytes:
            return torch.empty(0, dtype=dtype)
        return torch.from_numpy(data[self.offset : self.offset + self.nbytes]).view(dtype)


class Entry(msgspec.Struct, array_like=True):
    """One box of a tensor. Its values lie in the file of weights, and its patch in the other."""

    box: Box
    values: Span
    digest: int
    patch: tuple[Span, Span] | None


class Table(msgspec.Struct):
    target: Target
    entries: dict[str, list[Entry]]


class Offer(NamedTuple):
    """A verified version in shared memory. ``table`` holds a ``Table`` in MessagePack."""

    weights: SharedFile
    patches: SharedFile
    table: SharedFile


class Host:
    """One rank's link to the other ranks on its host. All ranks of an engine make theirs together.

    Args:
        instance: A name that all engines of the server share.
        boxes: The parts of each tensor that this rank loads.

    Attributes:
        is_keeper: Whether this rank keeps the host's copy.
        boxes: The parts of each tensor that any rank on this host loads.
        all_gather: Joins the keepers of an engine that spans hosts, which verify together.
    """

    def __init__(self, instance: str, boxes: dict[str, list[Box]]) -> None:
        self._own_boxes = boxes
        self._offer: Future[Offer | None] = Future()
        self._mapped: tuple[int, np.ndarray] | None = None  # The weights' inode, and their bytes.

        # Engines that each fit on this host load the same boxes, so one keeper serves them all. An
        # engine that spans hosts has its own keepers, since only its own ranks can gather.
        host = socket.gethostname()
        hosts_and_ids = gather_from_ranks((host, uuid.uuid4().hex))
        if any(other != host for other, _ in hosts_and_ids):
            instance = next(own_id for other, own_id in hosts_and_ids if other == host)
        self._address = f"\0jaxrefit-{instance}"
        self.is_keeper = self._listen()

        ranks = gather_from_ranks((self._address, self.is_keeper, boxes))
        self.boxes: dict[str, list[Box]] = {name: [] for name in boxes}
        for address, _, loaded in ranks:
            if address == self._address:
                for name, some in loaded.items():
                    self.boxes[name] += [box for box in some if box not in self.boxes[name]]
        keepers = [rank for rank, (_, is_keeper, _) in enumerate(ranks) if is_keeper]
        self.all_gather = _gloo_all_gather(keepers) if len(keepers) > 1 else None

    def expect_offer(self) -> None:
        """From now on, the ranks that fetch an offer wait for the next one."""
        self.withdraw(RefitError("Another update began before this one had its weights."))
        self._offer = Future()

    def offer(self, offer: Offer | None) -> None:
        """None says that there is nothing to load."""
        if self._offer.done():
            self._offer = Future()
        self._offer.set_result(offer)

    def withdraw(self, error: Exception) -> None:
        """Ends the offer. Any rank that waits for it, or fetches it later, raises the error."""
        if self._offer.done():
            self._offer = Future()
        self._offer.set_exception(error)

    def fetch(self) -> tuple[Target, dict[str, list[Part]]] | None:
        """Waits for the keeper's offer, and returns its version with this rank's parts of it."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(self._address)
            _check_same_user(connection)
            message, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, 3)
        if message == b"nothing":
            return None
        if not descriptors:
            problem = message.decode(errors="replace")
            raise RefitError(problem or "The rank that keeps this host's weights has ended.")
        offer = Offer(*map(SharedFile, descriptors))

        inode = os.fstat(offer.weights.descriptor).st_ino
        if self._mapped is None or self._mapped[0] != inode:
            self._mapped = inode, offer.weights.map()  # Kept, so that its pages fault only once.
        weights = self._mapped[1]
        patches = offer.patches.map()
        table = msgspec.msgpack.decode(offer.table.map().data, type=Table)
        parts: dict[str, list[Part]] = {}
        for name, entries in table.entries.items():
            by_box = {entry.box: entry for entry in entries}
            parts[name] = [_part(by_box[box], weights, patches) for box in self._own_boxes[name]]
        return table.target, parts

    def unmap(self) -> None:
        self._mapped = None

    def _listen(self) -> bool:
        """The first rank to take the address is the keeper."""
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            listener.bind(self._address)
        except OSError as error:
            listener.close()
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        listener.listen(1024)
        threading.Thread(None, self._serve, "jaxrefit-keeper", [listener], daemon=True).start()
        return True

    def _serve(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            with connection:
                try:
                    self._answer(connection)
                except OSError:  # That rank has ended.
                    continue

    def _answer(self, connection: socket.socket) -> None:
        try:
            _check_same_user(connection)
            offer = self._offer.result()
        except Exception as error:
            connection.send(describe(error).encode(errors="replace")[:_MESSAGE_BYTES])
            return
        if offer is None:
            connection.send(b"nothing")
        else:
            socket.send_fds(connection, [b"offer"], [file.descriptor for file in offer])


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, RefitError) else repr(error)


def gather_from_ranks(value: Any) -> list[Any]:
    """Every rank's value. The engines of a mixture of experts gather together, and others alone."""
    world = get_world_group()
    values = [None] * world.world_size
    dist.all_gather_object(values, value, group=world.cpu_group)
    return values


def _part(entry: Entry, weights: np.ndarray, patches: np.ndarray) -> Part:
    shape = [stop - start for start, stop in entry.box]
    values = entry.values.view(weights).view(shape)
    if entry.patch is None:
        return Part(values, entry.digest, None)
    indices, words = entry.patch
    return Part(values, entry.digest, (indices.view(patches), words.view(patches)))


def _check_same_user(connection: socket.socket) -> None:
    """An address with no file has no permissions either, so each end checks the other."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    if user != os.geteuid():
        raise RefitError(f"The ranks on one host must run as one user, found user {user}.")


def _gloo_all_gather(ranks: list[int]) -> AllGather:
    """Joins some ranks in a group of their own, so that it can run beside the model's."""
    group = dist.new_group(ranks, backend="gloo")

    def gather(own: torch.Tensor) -> list[torch.Tensor]:
        everyone = [torch.empty_like(own) for _ in ranks]
        dist.all_gather(everyone, own, group=group)
        return everyone

    def all_gather(data: bytes) -> list[bytes]:
        sizes = [int(size) for size in gather(torch.tensor([len(data)], device="cpu"))]
        padded = gather(torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8))
        return [x[:size].numpy().tobytes() for x, size in zip(padded, sizes, strict=True)]

    return all_gather
