"""A digest of weights that is the same on every mesh, and follows from their changes alone.

Each word is mixed with its coordinates into two uint32 hashes, and a leaf's *sums* are those hashes
added up. The digest covers the schema and every leaf's sums. docs/format.md defines it exactly.
``loops/hashing.py`` computes the sums in host memory, and ``arrays/digest.py`` on devices.
"""

import numpy as np
import xxhash

from jaxrefit.core.schema import Schema


def combine(schema: Schema, sums: np.ndarray) -> str:
    """The digest of a tree whose leaves have ``sums``: uint32 ``[leaves, 2]``."""
    return xxhash.xxh3_128_hexdigest(schema.canonical + sums.astype("<u4").tobytes())


def add_sums(totals: np.ndarray, rows: np.ndarray, sums: np.ndarray) -> None:
    """Adds each pair of ``sums`` to a row of ``totals``. ``rows`` may repeat."""
    for column in range(2):  # NumPy takes ten times as long for both columns at once.
        np.add.at(totals[:, column], rows, sums[:, column])
