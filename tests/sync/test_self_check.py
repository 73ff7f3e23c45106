"""A publisher commits nothing whose changes do not add up to the trainer's own digest."""

import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.delta import cpu, programs
from jaxrefit.delta.baseline import Baseline
from jaxrefit.sync import publisher
from tests.platforms import on_platform, overlooking_a_column
from tests.support import abstract, assert_same_bits, noise, on_device, step

OLD = {"w": noise((8, 2048))}
NEW = step(OLD, 0.05)


@pytest.mark.parametrize("call", ["publish", "publish_async"])
@pytest.mark.parametrize("baseline", ["device", "host"])
def test_an_accelerator_that_overlooks_a_change_is_noticed_at_any_step(tmp_path, call, baseline):
    with on_platform("accelerator"), jr.Publisher(tmp_path, baseline=baseline) as pub:
        for _ in range(4):
            pub.publish(on_device(OLD))
        with overlooking_a_column(1024), pytest.raises(jr.MismatchError, match=r"w: .*not add up"):
            getattr(pub, call)(on_device(NEW))
        assert jr.Subscriber(tmp_path).latest() == 3
        assert pub.publish(on_device(NEW)).kind == "anchor"
    assert_same_bits(jr.Subscriber(tmp_path).pull(abstract(OLD)), NEW)


def test_a_faulty_copy_into_the_baseline_sends_no_delta(tmp_path, monkeypatch):
    def faulty_copy(spec, program=programs.copy_program):
        return lambda words, leaf: program(spec)(words, leaf.at[0, 0].set(7))

    with on_platform("accelerator"), jr.Publisher(tmp_path) as pub:
        pub.publish(on_device(OLD))
        pub.publish(on_device(OLD))
        with monkeypatch.context() as patch:
            patch.setattr(programs, "copy_program", faulty_copy)
            pub.publish(on_device(NEW))
        with pytest.raises(jr.MismatchError, match="not add up"):
            pub.publish(on_device(OLD))
        assert_same_bits(jr.HostSubscriber(tmp_path).pull(), NEW)
        assert pub.publish(on_device(OLD)).kind == "anchor"
    assert_same_bits(jr.HostSubscriber(tmp_path).pull(), OLD)


def test_a_whole_leaf_that_changes_after_it_is_sent_does_not_stay_in_the_baseline(
    tmp_path, monkeypatch
):
    def change_and_advance(baseline, diff, advance=Baseline.advance):
        weights["w"][0, 0] = 7
        advance(baseline, diff)

    sent, weights = step(OLD, 1), step(OLD, 1)
    pub = jr.Publisher(tmp_path)
    pub.publish(OLD)
    monkeypatch.setattr(Baseline, "advance", change_and_advance)
    with pytest.raises(jr.InputError, match="changed while publish"):
        pub.publish(weights)
    assert_same_bits(jr.HostSubscriber(tmp_path).pull(), sent)
    assert pub.publish(weights).kind == "anchor"


def overlook_the_last_words(monkeypatch):
    def compare_less(job, layout, compare=cpu._compare):
        return compare(
            job._replace(pieces=job.pieces._replace(sizes=job.pieces.sizes - 64)), layout
        )

    monkeypatch.setattr(cpu, "_compare", compare_less)


def test_on_cpu_the_first_deltas_are_checked(tmp_path, monkeypatch):
    pub = jr.Publisher(tmp_path)
    pub.publish(on_device(OLD))
    overlook_the_last_words(monkeypatch)
    with pytest.raises(jr.MismatchError, match="not add up"):
        pub.publish(on_device(NEW))
    with pytest.raises(jr.MismatchError, match="not add up"):
        jr.encode_delta(OLD, NEW)
    assert jr.Subscriber(tmp_path).latest() == 0


def test_on_cpu_a_later_fault_is_found_at_the_next_check(tmp_path, monkeypatch):
    pub = jr.Publisher(tmp_path)
    for _ in range(4):
        pub.publish(OLD)
    overlook_the_last_words(monkeypatch)
    with pytest.raises(jr.MismatchError, match="not add up"):
        for _ in range(publisher._CHECK_EVERY):
            pub.publish(NEW)
    assert pub.publish(NEW).kind == "anchor"
    assert_same_bits(jr.HostSubscriber(tmp_path).pull(), NEW)


def test_a_damaged_baseline_sends_no_delta(tmp_path):
    pub = jr.Publisher(tmp_path)
    pub.publish(OLD)
    baseline = pub._last.baseline  # No public call can damage it.
    baseline.shards(baseline.tree.batches[0])[0][0][0, 0] ^= np.uint16(1)
    with pytest.raises(jr.MismatchError, match="not add up"):
        pub.publish(NEW)
    assert pub.publish(NEW).kind == "anchor"
