"""Sends tiles with sound checksums and any content through an update, with bounds checks on.

    NUMBA_BOUNDSCHECK=1 python -m tests.wire.fuzz_unpack SEED ROUNDS DTYPE...

A loop that oversteps an array then raises an ``IndexError``, which ends this program.
"""

import json
import random
import sys
from collections import Counter

import numpy as np
import zstandard

from jaxrefit.core import boxes
from jaxrefit.core.dtypes import DTYPES, exponent_field, words_per_element
from jaxrefit.core.errors import CorruptError
from jaxrefit.core.schema import LeafInfo, Schema
from jaxrefit.replica.host import HostShards
from jaxrefit.replica.partition import Partition
from jaxrefit.replica.update import Update
from jaxrefit.wire import fast, loops
from jaxrefit.wire.codecs import check_tile
from jaxrefit.wire.compact import encoding
from jaxrefit.wire.compact.ranks import encode_groups
from jaxrefit.wire.tiles import Region, Tile

LEAVES = 3


def any_box(rng, shape, width):
    """A box of words that splits no element."""
    spans = [sorted(rng.sample(range(n + 1), 2)) if rng.random() < 0.6 else (0, n) for n in shape]
    *leading, (start, stop) = spans
    return (*(range(*span) for span in leading), range(start * width, stop * width))


def any_shards(rng, dtype):
    """Random words, held in boxes that may overlap. It also returns the whole leaves."""
    shape = tuple(rng.choice([1, 2, 5, 16, 70]) for _ in range(rng.randint(1, 3)))
    schema = Schema(tuple(LeafInfo(((f"{n}",),), shape, dtype) for n in range(LEAVES)))
    width = words_per_element(dtype)
    wanted = {
        n: [any_box(rng, shape, width) for _ in range(rng.randrange(3))] for n in range(LEAVES)
    }
    shards = HostShards(Partition(schema, [wanted], 0))
    data = rng.randbytes(schema.nbytes)
    leaves = np.frombuffer(data, dtype).reshape(LEAVES, *shape)
    shards.fill(enumerate(leaves))
    return shards, leaves.view(schema.leaves[0].word_dtype).copy()


def sound_tile(rng, shards, region, dtype, codec):
    """A tile, with the positions and the diffs that it holds."""
    width = words_per_element(dtype)
    elements = region.positions // width
    chosen = np.sort(rng.sample(range(elements), rng.randint(1, min(elements, 60))))
    positions = (chosen[:, None] * width + np.arange(width)).reshape(-1)
    word = shards.layout.word_dtypes[0]
    diffs = np.frombuffer(rng.randbytes(positions.size * word.itemsize), word)
    tiles = fast.encode(fast.Changes.of_one_tile(region, positions, diffs))
    if codec == "compact":
        tiles = [job() for job in encoding.ranking_jobs(tiles[0], dtype, shards.read_box)]
    return tiles, positions, diffs


def scrambled(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3, 30])):
        at = rng.randrange(min(len(data), rng.choice([8, 40, 10**6])) or 1)
        data[at : at + rng.choice([0, 1, 1, 1, 1, 10**6])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(data)


def any_fast_content(rng, tile, word_bytes):
    content = zstandard.decompress(tile.data().tobytes())
    if rng.random() < 0.5:
        return scrambled(rng, content).ljust(len(content), b"\0")[: len(content)]
    planes = [
        rng.choice([b"\0", b"\0", b"\1", b"\xff"]) for _ in range(rng.randrange(9) + word_bytes)
    ]
    return b"".join(byte * tile.words for byte in planes)


def any_compact_content(rng, tile, dtype):
    """Well-formed blocks whose counts add up, so that their values reach the later loops."""
    width = words_per_element(dtype)
    changes = tile.words // width
    classes = rng.randrange(5)
    counts = np.bincount(rng.choices(range(classes + 1), k=changes), minlength=classes + 1).tolist()
    flips = rng.randint(0, min(tile.words, 3))
    per_leaf = [changes] + [0] * (len(tile.region.leaves) - 1)
    sizes = [*counts * (1 + width), flips]
    scale = rng.choice([1, 2, 8, 64])
    values = [rng.randrange(2**32 if rng.random() < 0.005 else scale) for _ in range(sum(sizes))]
    low = rng.randrange(2 ** exponent_field(dtype)[1])
    summary = encode_groups(np.array([*counts, flips, *per_leaf]), [classes + 2, len(per_leaf)])
    header = low.to_bytes(2, "little") + bytes([classes])
    return header + summary + encode_groups(np.array(values), sizes)


def spoiled(rng, tile, dtype):
    if tile.codec == "fast":
        data = zstandard.compress(any_fast_content(rng, tile, min(dtype.itemsize, 4)))
    elif rng.random() < 0.5:
        data = any_compact_content(rng, tile, dtype)
    else:
        data = scrambled(rng, tile.data().tobytes())
    words = tile.words if rng.random() < 0.9 else rng.randint(1, tile.region.positions)
    return Tile.of_bytes(tile.codec, tile.region, words, data)


def assert_holds(shards, words):
    for (leaf, box), buffer in shards.buffers.items():
        assert np.array_equal(buffer.words, words[leaf][boxes.slices(box)])


def one_round(rng, dtype):
    """It writes whatever decodes, as if the digest had been forged too."""
    shards, words = any_shards(rng, dtype)
    info = shards.layout.schema.leaves[0]
    box = any_box(rng, info.shape, words_per_element(dtype))
    leaves = tuple(rng.sample(range(LEAVES), rng.randint(1, LEAVES)))
    region = Region(leaves, boxes.start_of(box), boxes.shape_of(box))
    codec = rng.choice(["fast", "compact"])
    tiles, positions, diffs = sound_tile(rng, shards, region, dtype, codec)
    is_sound = rng.random() < 0.2
    if not is_sound:
        tiles = [spoiled(rng, tiles[0], dtype)]
        try:
            check_tile(codec, region, tiles[0].words, tiles[0].size, dtype)
        except ValueError:
            return "refused by the index"

    try:
        update = Update(shards, tiles, 0, is_anchor=False)
        sums = update.check({})
    except CorruptError:
        assert not is_sound
        assert_holds(shards, words)
        return f"{codec} refused"
    update.write()
    shards.recount()
    assert np.array_equal(shards.sums, sums)

    index = (list(leaves), *boxes.slices(box))
    if is_sound:
        inside = words[index].copy(order="C")
        inside.reshape(-1)[positions] += diffs
    else:  # Nothing outside the tile's region may have changed.
        inside = np.stack([shards.read_box(leaf, box)[0] for leaf in leaves])
    words[index] = inside
    assert_holds(shards, words)
    return f"{codec} {'sound' if is_sound else 'decoded'}"


def overstepping_is_noticed():
    too_short = np.zeros((2, 3), np.uint8)
    try:
        loops.planes.planes_to_words(too_short, np.zeros(4, np.uint16))
    except IndexError:
        return True
    return False


if __name__ == "__main__":
    seed, rounds, *names = sys.argv[1:]
    assert overstepping_is_noticed()
    rng = random.Random(seed)
    encoding._BITS_FOR_A_CLASS = -1000  # Or such small tiles would have no classes.
    outcomes = Counter(one_round(rng, DTYPES[rng.choice(names)]) for _ in range(int(rounds)))
    print(json.dumps(outcomes))
