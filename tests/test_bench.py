"""The refit benchmark, as the source of the docs' figures. Nothing here asserts a time."""

import json
import re

import numpy as np
import pytest

from benchmarks.refit import cases, model, peers, tables
from benchmarks.refit.__main__ import FIGURES, PAGES, main
from tests.support import count_changed

RESULTS = json.loads((FIGURES / "results.json").read_text())


def test_the_docs_have_each_table_of_the_stored_results_once():
    found, pages = tables.tables(RESULTS), [page.read_text(encoding="utf-8") for page in PAGES]
    assert sorted(re.findall(r"<!-- bench: (\w+) -->", "".join(pages))) == sorted(found)
    assert [tables.fill(page, found) for page in pages] == pages


def test_a_small_case_runs_from_the_command_line(tmp_path, monkeypatch, capsys):
    options = ["--leaves", "4", "--densities", "0.05", "--repeats", "1", "--output", str(tmp_path)]
    monkeypatch.setattr("sys.argv", ["bench", *options])
    main()
    (case,) = json.loads((tmp_path / "results.json").read_text())["cases"].values()
    old, change = cases.random_weights(4, (32, 32)), case["changes"]["5%"]
    assert change["changed"] == count_changed(old, cases.trained(old, 0.05))
    assert change["methods"]["int32 index and value"]["bytes"] == 6 * change["changed"]
    assert "| compact pull |" in capsys.readouterr().out
    assert (tmp_path / "bytes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("density", cases.DENSITIES)
def test_made_up_changes_have_the_density_that_they_are_named_for(density):
    old = cases.random_weights(1, (512, 512))
    for change in (cases.trained, cases.scattered):
        moved = peers.words(change(old, density)["leaf0"]) != peers.words(old["leaf0"])
        assert np.mean(moved) == pytest.approx(density, rel=0.2)


def test_two_methods_take_equally_long_at_their_break_even_speed():
    small, quick = model.Cost(seconds=5e-9, bytes=0.01), model.Cost(seconds=1e-9, bytes=0.03)
    assert model.break_even(small, quick) == pytest.approx(1e7)
    assert small.refit_seconds(1e9, 1e7) == pytest.approx(7) == quick.refit_seconds(1e9, 1e7)
    assert small.refit_seconds(1e9, 1e7, workers=5) == pytest.approx(3)


def test_threads_share_only_the_parallel_part_of_the_hosts_work():
    host_cost = {"nanoseconds_per_change": {"pull": {"gil": 2, "host": 18}}}
    assert model.host_seconds(host_cost, "pull", 1e9, threads=1) == pytest.approx(18)
    assert model.host_seconds(host_cost, "pull", 1e9, threads=16) == pytest.approx(3)
