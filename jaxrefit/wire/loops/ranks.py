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

from jaxrefit.wire.loops.compiling import Loop, Output, helper
from jaxrefit.wire.loops.finding import BLOCK_WORDS, list_bits
from jaxrefit.wire.loops.intrinsics import MASK_WORDS, array_at, divide, mask_of_range
from jaxrefit.wire.tiles import MAX_CLASSES, PLACE_BITS

_PLACE_MASK = 2**PLACE_BITS - 1
_NUMBER_MASK = 2**32 - 1
_RECIPROCAL_BITS = 2 * PLACE_BITS

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_SAMPLES = 2**13  # Of a tile's base, to estimate how many elements have each exponent.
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
    tags: Output,
) -> tuple[int, int]:
    """Chooses a tile's classes, and returns the lowest exponent and the number of classes.

    Args:
        positions: The rising positions of the changed words, which make up whole elements.
        like: Has the dtype of the words.
        changed: Zeros, as int64 scratch with an entry for each exponent.
        costs: The same, as float64.
        per_leaf: Starts as zeros, and gets the changed elements of each leaf.
        tags: Gets the tagged key of each changed element.
    """
    volume = order[0] * order[1]
    exponent_mask = (1 << field[1]) - 1
    for change in range(tags.size):
        leaf, index = divide(positions[change * width + width - 1], volume * width)
        base = array_at(addresses[leaf], volume * width, like)
        tags[change] = np.int64(base[index]) >> field[0] & exponent_mask
        changed[tags[change]] += 1
        per_leaf[leaf] += 1

    samples = min(divide(_SAMPLES + addresses.size - 1, addresses.size)[0], volume)
    for address in addresses:
        base = array_at(address, volume * width, like)
        for sample in range(samples):
            # The golden ratio spreads the samples, so that they follow no row or column.
            turns = sample * _GOLDEN_RATIO
            element = int((turns - int(turns)) * volume)
            costs[np.int64(base[element * width + width - 1]) >> field[0] & exponent_mask] += 1
    for exponent in range(costs.size):
        held = max(costs[exponent] * (volume / samples), float(changed[exponent]))
        costs[exponent] = _entropy(changed[exponent], held) + _BITS_FOR_A_CANDIDATE * held
        costs[exponent] += bits_for_a_class
    low, classes = _cheapest_classes(changed, costs, tags.size, volume * addresses.size)

    reciprocals = _reciprocals(order)
    for change in range(tags.size):
        leaf, index = divide(positions[change * width], volume * width)
        kind = tags[change] - low
        if not 0 <= kind < classes:
            kind = classes
        place = leaf * volume + _place(index >> (width >> 1), order, reciprocals)
        tags[change] = (kind << PLACE_BITS | place) << 32 | change
    return low, classes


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
            for classes in range(min(MAX_CLASSES, changed.size - low) + 1):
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
    found: Output,
    keys: Output,
) -> int:
    """Lists the keys of the candidates, in no order, and returns how many there are.

    Args:
        held_addresses: For each leaf, the address of a bool for each word, which says whether this
            process holds it. It is 0 where it holds them all.
        found: Scratch for the indices of a block, and a mask more.
        keys: Has room for every element.
    """
    volume = order[0] * order[1]
    size = volume * width
    exponent_mask = (1 << field[1]) - 1
    field_mask = exponent_mask << field[0]
    last_words = np.uint64(0xFFFF_FFFF_FFFF_FFFF if width == 1 else 0xAAAA_AAAA_AAAA_AAAA)
    reciprocals = _reciprocals(order)
    listed = 0
    for leaf in range(addresses.size):
        base = array_at(addresses[leaf], size, like)
        held = array_at(held_addresses[leaf], size, _BYTE)
        for first in range(0, size, BLOCK_WORDS):
            count = 0
            for start in range(first, min(first + BLOCK_WORDS, size), MASK_WORDS):
                if start + MASK_WORDS <= size:
                    mask = mask_of_range(
                        base, start, field_mask, low << field[0], classes << field[0]
                    )
                else:
                    mask = np.uint64(0)
                    for bit in range(size - start):
                        kind = (np.int64(base[start + bit]) >> field[0] & exponent_mask) - low
                        mask |= np.uint64(0 <= kind < classes) << np.uint64(bit)
                count = list_bits(mask & last_words, start, found, count)
            for n in range(count):
                index = found[n]
                if held_addresses[leaf] and not held[index]:
                    continue
                kind = (np.int64(base[index]) >> field[0] & exponent_mask) - low
                place = leaf * volume + _place(index >> (width >> 1), order, reciprocals)
                keys[np.uint64(listed)] = kind << PLACE_BITS | place
                listed += 1
    return listed


_BYTE = np.zeros(0, np.uint8)


@helper
def _reciprocals(order: np.ndarray) -> tuple[int, int, int]:
    """The columns of a strip, and multipliers that divide by the box's columns and by a strip's.

    They are exact for numbers of ``PLACE_BITS`` bits, and far quicker than a division.
    """
    strip_columns, _ = divide(order[1], order[2])
    by_columns, _ = divide((1 << _RECIPROCAL_BITS) + order[1] - 1, order[1])
    by_strip_columns, _ = divide((1 << _RECIPROCAL_BITS) + strip_columns - 1, strip_columns)
    return strip_columns, by_columns, by_strip_columns


@helper
def _quotient(value: int, reciprocal: int) -> int:
    return np.int64(np.uint64(value) * np.uint64(reciprocal) >> np.uint64(_RECIPROCAL_BITS))


@helper
def _place(element: int, order: np.ndarray, reciprocals: tuple[int, int, int]) -> int:
    """The place in one leaf's order of an element that is counted in row-major order."""
    strip_columns, by_columns, by_strip_columns = reciprocals
    if strip_columns < 4:  # A place times the reciprocal of so small a number would overflow.
        row, column = divide(element, order[1])
        strip, _ = divide(column, strip_columns)
    else:
        row = _quotient(element, by_columns)
        column = element - row * order[1]
        strip = _quotient(column, by_strip_columns)
    return (strip * order[0] + row - strip) * strip_columns + column


@Loop
def rank_changes(
    tags: np.ndarray,
    keys: np.ndarray,
    diffs: np.ndarray,
    counts: Output,
    ranks: Output,
    ranked_diffs: Output,
) -> None:
    """Finds the rising keys of some changes among the rising ``keys`` of the candidates.

    ``counts`` starts as zeros, with an entry for each class and one for the other changes. Both
    arrays of diffs are ``[changes, words of an element]``.
    """
    candidate = first_of_class = 0
    for change in range(tags.size):
        key = tags[change] >> 32
        kind = key >> PLACE_BITS
        ranks[change] = key & _PLACE_MASK
        if kind < counts.size - 1:
            if not counts[kind]:
                while candidate < keys.size and keys[candidate] < kind << PLACE_BITS:
                    candidate += 1
                first_of_class = candidate
            while candidate < keys.size and keys[candidate] < key:
                candidate += 1
            ranks[change] = candidate - first_of_class
        counts[kind] += 1
        for word in range(diffs.shape[1]):
            ranked_diffs[change, word] = diffs[tags[change] & _NUMBER_MASK, word]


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

    top_bit = 1 << (8 * diffs.itemsize - 1)
    flips = 0
    previous = -1
    for word in range(diffs.shape[1]):
        for change in range(ranks.size):
            number = word * ranks.size + change
            diff = np.int64(diffs[change, word])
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

    top_bit = 1 << (8 * diffs.itemsize - 1)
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
    strip_columns, _ = divide(order[1], order[2])
    change = tagged = 0
    for kind in range(counts.size):
        for _ in range(counts[kind]):
            place = ranks[change]
            if place >= 0:
                if kind < counts.size - 1:
                    if first_keys[kind] + place >= first_keys[kind + 1]:
                        return -1
                    place = np.int64(keys[first_keys[kind] + place]) & _PLACE_MASK
                rest, column = divide(place, strip_columns)
                rest, row = divide(rest, order[0])
                leaf, strip = divide(rest, order[2])
                element = (leaf * order[0] + row) * order[1] + strip * strip_columns + column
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
