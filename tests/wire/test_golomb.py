"""The integer codes: exact, near the entropy, and strict about what they read."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrefit as jr
from jaxrefit.wire.compact.ranks import decode_groups, encode_groups
from tests import spec_reader

GROUP = st.integers(0, 32).flatmap(lambda n: st.lists(st.integers(0, 2**n - 1), max_size=40))


@settings(max_examples=200)
@given(st.lists(GROUP, min_size=1, max_size=5).filter(any), st.binary(max_size=3))
def test_any_groups_come_back_here_and_in_the_documented_reader(groups, after):
    values, sizes = [x for group in groups for x in group], list(map(len, groups))
    data = encode_groups(np.array(values, np.int64), sizes) + after
    found, rest = decode_groups(np.frombuffer(data, np.uint8), sizes)
    assert (found.tolist(), rest.tobytes()) == (values, after)
    assert spec_reader.read_groups(data, sizes) == (groups, after)


@pytest.mark.parametrize("chance", [0.5, 0.3, 0.05, 1e-3, 1e-6])
def test_gaps_cost_little_more_than_their_entropy(chance):
    gaps = np.random.default_rng(0).geometric(chance, 20_000) - 1
    entropy = -np.log2(chance) - (1 - chance) / chance * np.log2(1 - chance)
    assert 8 * len(encode_groups(gaps, [gaps.size])) / gaps.size < entropy + 0.15


def test_a_few_huge_values_do_not_raise_the_cost_of_the_rest():
    values = np.append(np.zeros(8000, int), [2**32 - 1] * 3)
    assert len(encode_groups(values, [values.size])) < 1050


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "ends too soon"),
        (b"\x60\xff", "no known code"),
        (b"\x20\x01", "ends too soon"),
        (b"\x20\x07", "more heads than values"),
        (b"\x08\x00", "ends too soon"),
        (b"\x5f\x0c" + bytes(9), "over 32 bits"),
        (b"\x3f\x0c" + bytes(9), "over 32 bits"),
    ],
)
def test_bad_bytes_are_refused(data, message):
    with pytest.raises(jr.CorruptError, match=message):
        decode_groups(np.frombuffer(data, np.uint8), [2])
