"""zstd frames, tuned for *byte planes*, which each hold one byte of many integers.

Planes compress far better than the integers themselves, since the high bytes of gaps and of diffs
are nearly all zero.
"""

import threading
from collections.abc import Sequence

import numpy as np
import zstandard

from jaxrefit.core.errors import CorruptError

# Byte planes have skewed bytes but few repeats, and a short match costs more than its literals.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
_END_OF_BLOCK = zstandard.COMPRESSOBJ_FLUSH_BLOCK


class _Contexts(threading.local):
    """zstd's contexts are slow to make, and must not be shared between threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.text_compressor = zstandard.ZstdCompressor(level=5)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(data: np.ndarray, plane_size: int) -> bytes:
    """One frame, in which each plane starts a block and so gets a Huffman table of its own."""
    stream = _contexts.compressor.compressobj(size=data.size)
    view = data.data
    pieces = [stream.compress(view[:plane_size])]
    for start in range(plane_size, data.size, plane_size):
        pieces += (stream.flush(_END_OF_BLOCK), stream.compress(view[start : start + plane_size]))
    pieces.append(stream.flush())
    return b"".join(pieces)


def compress_text(text: bytes) -> bytes:
    """One frame, for JSON, which has many repeats."""
    return _contexts.text_compressor.compress(text)


def decompress(frame: memoryview, sizes: Sequence[int], what: str) -> bytes:
    """One frame's content. A frame that declares a size not in ``sizes`` is not opened."""
    try:
        size = zstandard.frame_content_size(frame)
        if size not in sizes:
            raise CorruptError(
                f"{what} declares {size} bytes, where {sizes[0]} to {sizes[-1]} were expected. "
                "It was not written by jaxrefit."
            )
        return _contexts.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise CorruptError(f"{what} is not a sound zstd frame: {error}") from None
