import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrefit as jr
from jaxrefit import routing
from tests import support
from tests.routing.moe import random_routes, random_tokens

DUMMY, MISSING = [0, 1], [-1, -1]


def layer(*rows):
    """Routes (n, 1, K) of a model with one layer."""
    return np.array(rows)[:, None]


def test_padding_and_last_tokens_get_the_dummy_and_a_shortfall_falls_back():
    captured = [layer([7, 6], [5, 4], [3, 2]), layer([2, 7]), np.zeros((0, 1, 2), int)]
    routes = routing.pad_routes(captured, [3, 4, 0], num_experts=8)
    assert routes.dtype == np.int8
    assert routes[:, :, 0].tolist() == [
        [[7, 6], [5, 4], DUMMY, DUMMY],
        [[2, 7], MISSING, MISSING, DUMMY],
        [DUMMY] * 4,
    ]


def test_a_buffer_is_finished_on_both_sides():
    buffer = layer([0, 0], [7, 6], [5, 4], [0, 0], [0, 0])[None]
    routes = routing.finish_routes(buffer, [[0, 1, 1, 1, 0]])
    assert routes.dtype == np.int16
    assert routes[0, :, 0].tolist() == [DUMMY, [7, 6], [5, 4], DUMMY, DUMMY]


@pytest.mark.parametrize(
    ("start", "later", "middle"),
    [
        (0, layer([6, 7], [5, 4], [3, 2], DUMMY), [5, 4]),
        (1, layer([5, 4], [3, 2], DUMMY), [5, 4]),
        (2, layer([3, 2], DUMMY), MISSING),
    ],
)
def test_a_turns_dummy_gives_way(start, later, middle):
    joined = routing.join_turns(layer([7, 6], DUMMY), later, start=start)
    assert joined[:, 0].tolist() == [[7, 6], middle, [3, 2], DUMMY]


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.integers(1, 3), st.booleans())
def test_each_token_reaches_its_rank_with_its_route(lengths, size, fill):
    routes, ids = random_routes(len(lengths), 9, 2), random_tokens(len(lengths), 9)
    width = 60 if fill else None
    packed = routing.pack_routes(routes, lengths, input_ids=ids, cp_size=size, width=width)
    assert packed.routes.shape[1] == (width or packed.offsets[-1])
    total = 0
    for rank in range(size):
        expected = []
        for sample, length in enumerate(lengths):
            chunk = -(-length // (2 * size))
            mine = (rank, 2 * size - 1 - rank)
            expected += [(sample, t) for t in range(length) if t // chunk in mine]
        shard = routing.cp_shard(packed, cp_rank=rank, cp_size=size)
        valid = shard.token_identity[..., 2] == 1
        assert list(map(tuple, shard.token_identity[valid][:, :2].tolist())) == expected
        assert shard.routes[valid].tolist() == [routes[at].tolist() for at in expected]
        assert shard.input_ids[valid].tolist() == [ids[at] for at in expected]
        assert (shard.routes[~valid] == DUMMY).all()
        assert shard.offsets[-1] == valid.size == packed.offsets[-1] // size
        total += routing.verify_token_identity(
            shard.token_identity,
            routes=shard.routes,
            source_routes=routes,
            input_ids=shard.input_ids,
            source_input_ids=ids,
        )
    assert total == sum(lengths)


def test_the_identity_check_names_a_token_or_a_route_that_took_another_cut():
    routes, ids = random_routes(2, 8, 2), np.arange(16).reshape(2, 8)
    packed = routing.pack_routes(routes, [8, 8], input_ids=ids, cp_size=2)
    shard = routing.cp_shard(packed, cp_rank=0, cp_size=2)
    as_one = routing.cp_shard(packed._asdict() | {"offsets": None}, cp_rank=0, cp_size=2)
    sources = {"source_routes": routes, "source_input_ids": ids}
    with pytest.raises(jr.RefitError, match=r"input_ids\[0, 2\] is sample 0, position 6: .*6, .*2"):
        routing.verify_token_identity(
            shard.token_identity, routes=shard.routes, input_ids=as_one["input_ids"], **sources
        )
    with pytest.raises(jr.RefitError, match=r"routes\[0, 2\] is sample 0, position 6, payload_idx"):
        routing.verify_token_identity(
            shard.token_identity, routes=as_one["routes"], input_ids=shard.input_ids, **sources
        )
    with pytest.raises(jr.RefitError, match=r"found \(1, 0\)"):
        routing.verify_token_identity(
            shard.token_identity, routes=shard.routes, source_routes=routes[:1]
        )


def test_the_gap_counts_sets_of_experts_and_skips_what_has_no_route():
    rollout = np.array([[DUMMY, DUMMY], [[1, 2], [3, 4]], [[1, 2], MISSING], [DUMMY, DUMMY]])
    trainer = np.array([[[5, 6], [5, 6]], [[2, 1], [3, 5]], [[1, 2], [6, 7]], [[5, 6], [5, 6]]])
    gap = routing.compare_routes(
        rollout[None],
        trainer[None],
        mask=[[False, True, True, True]],
        rollout_logprobs=np.log([0.5, 0.25, 0.5]),
        trainer_logprobs=[np.log(0.5), np.log(0.5), -np.inf],
        logprob_mask=[True, True, False],
    )
    assert (gap.tokens, gap.differing, gap.fallback) == (2, 0.5, 0.25)
    assert gap.differing_by_layer == (0, 1)
    gaps = gap.mean_logprob_gap, gap.max_logprob_gap, gap.kl
    assert gaps == pytest.approx((np.log(2) / 2, np.log(2), (1 - np.log(2)) / 2))
    assert "differ in MoE layer 2 100.00%" in " ".join(str(gap).split())


ROUTES = random_routes(2, 6, 1)
REFUSALS = {
    "below the number of experts": lambda: routing.pad_routes([[[[200]]]], [2], num_experts=128),
    "fit int16": lambda: routing.pad_routes([[[[40_000]]]], [2]),
    "at most 5 rows": lambda: routing.pad_routes(ROUTES, [6, 5]),
    r"lengths\[0\]: expected 0 to 4": lambda: routing.pad_routes(ROUTES, [6, 6], width=4),
    "distinct": lambda: routing.finish_routes(0 * ROUTES, np.ones((2, 6), bool)),
    "mask: expected booleans": lambda: routing.finish_routes(ROUTES, [6, 6]),
    "Pass start=": lambda: routing.join_turns(ROUTES[0], ROUTES[1, :2]),
    "at least 16": lambda: routing.pack_routes(ROUTES, [6, 6], cp_size=2, width=12),
    "one for each sample": lambda: routing.pack_routes(ROUTES, [6]),
    "multiple of 2": lambda: routing.cp_shard(ROUTES, cp_rank=0, cp_size=2),
    "less than cp_size": lambda: routing.cp_shard(ROUTES, cp_rank=3, cp_size=3),
    "a rise from 0": lambda: routing.cp_shard(ROUTES, cp_rank=0, cp_size=2, offsets=[0, 4]),
    "trainer: expected shape": lambda: routing.compare_routes(ROUTES, ROUTES[:, 1:]),
    "found none": lambda: routing.compare_routes(0 * ROUTES - 1, ROUTES),
    "rows of each sample": lambda: routing.pad_routes(None, [1]),
    "real numbers": lambda: routing.compare_routes(
        ROUTES, ROUTES, rollout_logprobs=["a"], trainer_logprobs=[0]
    ),
    "both, or neither": lambda: routing.compare_routes(ROUTES, ROUTES, rollout_logprobs=[0.0]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused(message):
    with pytest.raises(jr.RefitError, match=message):
        REFUSALS[message]()


def test_a_trailing_run_of_dummies_gives_way_to_the_next_turn():
    joined = routing.join_turns(layer([7, 6], DUMMY, DUMMY), layer([3, 2], DUMMY), start=2)
    assert joined[:, 0].tolist() == [[7, 6], [-1, -1], [3, 2], DUMMY]


def test_an_array_that_explicit_axes_split_along_t_takes_the_same_cut():
    def cut(array):
        return routing.cp_shard(array, cp_rank=0, cp_size=2)

    slots = np.arange(16).reshape(2, 8)
    split = jax.device_put(slots, support.sharding((2, 2), "x", "y"))
    for found in (cut(split), jax.jit(cut)(split), cut(jax.device_put(slots))):
        np.testing.assert_array_equal(found, slots[:, [0, 1, 6, 7]])
