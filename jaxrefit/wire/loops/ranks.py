"""Loops between positions and the ranks of a ``compact`` tile.

The *candidates* of a tile are its elements whose exponents have a class. A *key* is a class, and
then a place in the tile's order. A *tag* is a key or a position, with the number of its change in
the low 32 bits, so that sorting tags also tells where each came from.

The base's words lie at ``addresses``: the tile's box of each leaf, contiguous. ``order`` is that
box's rows, its columns and its strips, in elements. ``field`` is the lowest bit of the exponent in
an element's last word, and the number of its bits. ``width`` is the words of an element.
"""

import math

import numpy as np

from jaxrefit.wire.loops.compiling import Loop, Output, helper, int64
from jaxrefit.wire.loops.finding import BLOCK_WORDS, list_bits, read_ahead
from jaxrefit.wire.loops.intrinsics import (
    BYTES,
    MASK_WORDS,
    array_at,
    divide,
    divide_by,
    item_bytes,
    mask_of_range,
    prefetch,
    smaller,
)
from jaxrefit.wire.tiles import MAX_CLASSES, PLACE_BITS

_PLACE_MASK = 2**PLACE_BITS - 1
_NUMBER_MASK = 2**32 - 1
_AHEAD = 32

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_SAMPLES = 2**13  # Of a tile's base, to estimate how many elements have each exponent.
_RUN_OF_SAMPLES = 8
_BITS_FOR_A_CANDIDATE = 1 / 32  # What listing one must save, to be worth the time.


@Loop
def classify_changes(
    addresses: np.ndarray,
    order: np.ndarray,
    field: np.ndarray,
    width: int,
    bits_for_a_class: int,
    positions: np.ndarray,
    like: np.ndarray,
    changed: Output,
    costs: Output,
    per_leaf: Output,
    keys: Output,
) -> tuple[int, int]:
    """Chooses a tile's classes, and returns the lowest exponent and the number of classes.

    Args:
        positions: The rising positions of the changed words, which make up whole elements.
        like: Has the dtype of the words.
        changed: Zeros, as int64 scratch with an entry for each exponent.
        costs: The same, as float64.
        per_leaf: Starts as zeros, and gets the changed elements of each leaf.
        keys: Gets the key of each changed element.
    """
    rows, columns, strips = order
    volume = rows * columns
    size = volume * width
    shift = field[0]
    exponent_mask = (1 << field[1]) - 1

    # Nearly every word that is read here misses the cache, so each is asked for ahead of time.
    # Until the classes are known, a key holds its change's exponent.
    for change in range(keys.size):
        leaf, index = divide_by(positions[smaller(change + _AHEAD, keys.size - 1) * width], size)
        prefetch(addresses[leaf] + index * item_bytes(like))
        leaf, index = divide_by(positions[change * width + width - 1], size)
        word = int64(array_at(addresses[leaf], size, like)[index])
        keys[change] = word >> shift & exponent_mask
    for change in range(keys.size):
        changed[keys[change]] += 1

    # The samples come in short runs, so that each line of the cache gives several.
    run = smaller(_RUN_OF_SAMPLES, volume)
    runs_of_a_leaf, _ = divide(_SAMPLES + run * addresses.size - 1, run * addresses.size)
    runs_of_a_leaf = smaller(runs_of_a_leaf, divide(volume, run)[0])
    samples = runs_of_a_leaf * run
    for address in addresses:
        base = array_at(address, size, like)
        for number in range(runs_of_a_leaf):
            prefetch(address + _sampled(number + _AHEAD, volume - run) * width * item_bytes(like))
            first = _sampled(number, volume - run)
            for element in range(first, first + run):
                costs[int64(base[element * width + width - 1]) >> shift & exponent_mask] += 1
    for exponent in range(costs.size):
        held = costs[exponent] * (volume / samples)
        if held < changed[exponent]:
            held = float(changed[exponent])
        costs[exponent] = _entropy(changed[exponent], held) + _BITS_FOR_A_CANDIDATE * held
        costs[exponent] += bits_for_a_class
    low, classes = _cheapest_classes(changed, costs, keys.size, volume * addresses.size)

    strip_columns, _ = divide(columns, strips)
    for change in range(keys.size):
        leaf, index = divide_by(positions[change * width], size)
        per_leaf[leaf] += 1
        kind = int64(keys[change]) - low
        if not 0 <= kind < classes:
            kind = classes
        _, place = _strip_and_place(index >> (width >> 1), rows, columns, strip_columns)
        keys[change] = kind << PLACE_BITS | (leaf * volume + place)
    return low, classes


@helper
def _sampled(sample: int, volume: int) -> int:
    """The golden ratio spreads the samples, so that they follow no row or column."""
    turns = sample * _GOLDEN_RATIO
    return int64((turns - int64(turns)) * volume)


@helper
def _cheapest_classes(
    changed: np.ndarray, costs: np.ndarray, changes: int, elements: int
) -> tuple[int, int]:
    """The run of exponents with which the positions should take the fewest bits."""
    fewest_bits = np.inf
    best = (0, 0)
    for low in range(changed.size):
        if changed[low]:
            bits_in_classes = 0.0
            others = changes
            for classes in range(smaller(MAX_CLASSES, changed.size - low) + 1):
                if classes:
                    bits_in_classes += costs[low + classes - 1]
                    others -= changed[low + classes - 1]
                bits = bits_in_classes + _entropy(others, float(elements))
                if bits < fewest_bits:
                    fewest_bits = bits
                    best = (low, classes)
    return best


@helper
def _entropy(chosen: int, among: float) -> float:
    """The bits that say which of some elements are the chosen ones."""
    if not 0 < chosen < among:
        return 0.0
    others = among - chosen
    return chosen * math.log2(among / chosen) + others * math.log2(among / others)


@Loop
def list_candidates(
    addresses: np.ndarray,
    held_addresses: np.ndarray,
    order: np.ndarray,
    field: np.ndarray,
    width: int,
    low: int,
    classes: int,
    like: np.ndarray,
    keys: Output,
    strips: Output,
) -> int:
    """Lists the keys of the candidates, in row-major order, and returns how many there are.

    Args:
        held_addresses: For each leaf, the address of a bool for each word, which says whether this
            process holds it. It is 0 where it holds them all.
        keys: Has room for every element, and the spare entries of ``list_bits``.
        strips: Gets the strip of each candidate, counted on through the leaves.
    """
    rows, columns, strips_of_a_leaf = order
    strip_columns, _ = divide(columns, strips_of_a_leaf)
    size = rows * columns * width
    shift = field[0]
    exponent_mask = (1 << field[1]) - 1
    last_words = np.uint64(0xFFFF_FFFF_FFFF_FFFF if width == 1 else 0xAAAA_AAAA_AAAA_AAAA)
    listed = 0
    for leaf in range(addresses.size):
        base = array_at(addresses[leaf], size, like)
        held = array_at(held_addresses[leaf], size, BYTES)
        is_all_held = held_addresses[leaf] == 0
        start_of_leaf = listed
        for first in range(0, size, BLOCK_WORDS):
            found = listed
            for start in range(first, smaller(first + BLOCK_WORDS, size), MASK_WORDS):
                read_ahead(base, start)
                mask = _in_classes(base, start, shift, exponent_mask, low, classes)
                found = list_bits(mask & last_words, start, keys, found)
            # While the block is in the cache, each index gets its class.
            for n in range(listed, found):
                index = keys[np.uint64(n)]
                kind = (int64(base[index]) >> shift & exponent_mask) - low
                keys[np.uint64(listed)] = kind << PLACE_BITS | index
                listed += is_all_held or held[index] != 0

        # The indices become places in a loop of their own, which can be vectorized.
        for n in range(start_of_leaf, listed):
            key = int64(keys[np.uint64(n)])
            element = (key & _PLACE_MASK) >> (width >> 1)
            strip, place = _strip_and_place(element, rows, columns, strip_columns)
            keys[np.uint64(n)] = (key & ~_PLACE_MASK) + leaf * rows * columns + place
            strips[np.uint64(n)] = leaf * strips_of_a_leaf + strip
    return listed


@helper
def _in_classes(
    base: np.ndarray, start: int, shift: int, exponent_mask: int, low: int, classes: int
) -> np.uint64:
    """The mask of the words from ``start`` whose exponent field has a class."""
    if start + MASK_WORDS <= base.size:
        return mask_of_range(base, start, exponent_mask << shift, low << shift, classes << shift)
    mask = np.uint64(0)
    for bit in range(base.size - start):
        kind = (int64(base[start + bit]) >> shift & exponent_mask) - low
        mask |= np.uint64(0 <= kind < classes) << np.uint64(bit)
    return mask


@Loop
def sort_candidates(keys: np.ndarray, strips: np.ndarray, slots: Output, rising: Output) -> None:
    """Sorts what ``list_candidates`` gave. The keys of one class in one strip already rise.

    ``slots`` is zeros, as scratch ``[classes, strips of all the leaves]``.
    """
    for candidate in range(keys.size):
        _count_candidate(keys, strips, candidate, slots)
    start = 0
    for kind in range(slots.shape[0]):
        start = _to_starts(slots, kind, start)
    for candidate in range(keys.size):
        rising[_count_candidate(keys, strips, candidate, slots)] = keys[candidate]


@helper
def _strip_and_place(element: int, rows: int, columns: int, strip_columns: int) -> tuple[int, int]:
    """The strip of an element that is counted in row-major order, and its place in its leaf."""
    row, column = divide_by(np.int32(element), np.int32(columns))
    strip, column = divide_by(column, np.int32(strip_columns))
    return strip, (strip * rows + row) * strip_columns + column


@Loop
def rank_changes(
    change_keys: np.ndarray,
    keys: np.ndarray,
    strips: np.ndarray,
    slots: Output,
    counts: Output,
    tags: Output,
) -> None:
    """Finds the rank of each change among what ``list_candidates`` gave. Both are row-major.

    Args:
        slots: Zeros, as scratch ``[classes, strips of all the leaves]``.
        counts: Starts as zeros, and gets the changes in each class, and then the others.
        tags: Starts as zeros, and gets each change's class and rank in the form of a tagged key.
    """
    classes = slots.shape[0]

    # For now a tag gets its change's strip, and the candidates of its class that precede it there.
    candidate = 0
    for change in range(change_keys.size):
        wanted = change_keys[change]
        if wanted >> PLACE_BITS < classes:
            while candidate < keys.size and keys[np.uint64(candidate)] != wanted:
                _count_candidate(keys, strips, candidate, slots)
                candidate += 1
            if candidate < keys.size:
                strip = strips[candidate]
                tags[change] = int64(strip) << 32 | slots[wanted >> PLACE_BITS, strip]
    for rest in range(candidate, keys.size):
        _count_candidate(keys, strips, rest, slots)

    for kind in range(classes):
        _to_starts(slots, kind, 0)
    for change in range(change_keys.size):
        key = int64(change_keys[change])
        kind = key >> PLACE_BITS
        if kind < classes:
            rank = slots[kind, tags[change] >> 32] + (tags[change] & _NUMBER_MASK)
            key = kind << PLACE_BITS | rank
        counts[kind] += 1
        tags[change] = key << 32 | change


@helper
def _count_candidate(
    keys: np.ndarray, strips: np.ndarray, candidate: int, slots: np.ndarray
) -> int:
    """Adds a candidate to the count of its class and strip, and returns that count as it was."""
    kind = keys[np.uint64(candidate)] >> np.uint32(PLACE_BITS)
    strip = strips[np.uint64(candidate)]
    count = slots[kind, strip]
    slots[kind, strip] = count + 1
    return count


@helper
def _to_starts(slots: np.ndarray, kind: int, start: int) -> int:
    """Turns a class's count in each strip into that strip's start, and returns the class's end."""
    for strip in range(slots.shape[1]):
        count = slots[kind, strip]
        slots[kind, strip] = start
        start += count
    return start


@Loop
def ranks_to_values(
    counts: np.ndarray, ranks: np.ndarray, diffs: np.ndarray, values: Output
) -> int:
    """Writes the gaps, the differences and the flips of a tile, and returns how many flips."""
    change = 0
    for count in counts:
        previous = -1
        for _ in range(count):
            values[change] = ranks[change] - previous - 1
            previous = ranks[change]
            change += 1

    top_bit = 1 << (8 * item_bytes(diffs) - 1)
    flips = 0
    previous = -1
    for word in range(diffs.shape[1]):
        for change in range(ranks.size):
            number = word * ranks.size + change
            diff = int64(diffs[change, word])
            # A float that crosses zero flips its top bit, and moves its others no more than usual.
            small = ((diff + (top_bit >> 1)) & (top_bit - 1)) - (top_bit >> 1)
            values[ranks.size + number] = (small << 1) ^ (small >> 63)
            if (diff - small) & top_bit:
                values[ranks.size + diffs.size + flips] = number - previous - 1
                previous = number
                flips += 1
    return flips


@Loop
def values_to_ranks(
    counts: np.ndarray, values: np.ndarray, elements: int, ranks: Output, diffs: Output
) -> bool:
    """The inverse of ``ranks_to_values``. It returns False at a value that is out of range.

    ``values`` may hold any numbers below 2**32. ``counts`` must add up to the size of ``ranks``.
    """
    change = 0
    for count in counts:
        rank = -1
        for _ in range(count):
            rank += values[change] + 1
            if rank >= elements:
                return False
            ranks[change] = rank
            change += 1

    top_bit = 1 << (8 * item_bytes(diffs) - 1)
    for word in range(diffs.shape[1]):
        for change in range(ranks.size):
            zigzag = values[(word + 1) * ranks.size + change]
            if zigzag >= top_bit:
                return False
            diffs[change, word] = (zigzag >> 1) ^ -(zigzag & 1)
    number = -1
    for gap in values[ranks.size + diffs.size :]:
        number += gap + 1
        if number >= diffs.size:
            return False
        word, change = divide(number, ranks.size)
        diffs[change, word] ^= top_bit
    return True


@Loop
def locate_ranks(
    keys: np.ndarray,
    first_keys: np.ndarray,
    counts: np.ndarray,
    ranks: np.ndarray,
    order: np.ndarray,
    tags: Output,
) -> int:
    """Tags the position of each ranked element, and returns how many, or -1 at too large a rank.

    ``first_keys`` has the start of each class in the rising ``keys``, and then their end. A change
    whose rank is negative lies in another process, and is left out.
    """
    rows, columns, strips = order
    strip_columns, _ = divide(columns, strips)
    change = tagged = 0
    for kind in range(counts.size):
        for _ in range(counts[kind]):
            place = ranks[change]
            if place >= 0:
                if kind < counts.size - 1:
                    if first_keys[kind] + place >= first_keys[kind + 1]:
                        return -1
                    place = int64(keys[first_keys[kind] + place]) & _PLACE_MASK
                rest, column = divide_by(place, strip_columns)
                rest, row = divide_by(rest, rows)
                leaf, strip = divide_by(rest, strips)
                element = (leaf * rows + row) * columns + strip * strip_columns + column
                tags[tagged] = element << 32 | change
                tagged += 1
            change += 1
    return tagged


@Loop
def untag_changes(
    tags: np.ndarray, ranked_diffs: np.ndarray, positions: Output, diffs: Output
) -> bool:
    """Lists the words of some rising tagged elements. It returns False if one comes twice."""
    width = ranked_diffs.shape[1]
    previous = -1
    for change in range(tags.size):
        element = tags[change] >> 32
        if element == previous:
            return False
        previous = element
        for word in range(width):
            positions[change * width + word] = element * width + word
            diffs[change * width + word] = ranked_diffs[tags[change] & _NUMBER_MASK, word]
    return True
