"""Data sets as people download them: Parquet, in shards, with nested columns."""

import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxrefit as jr
from jaxrefit.recipes import data
from jaxrefit.recipes.config_file import load_config
from jaxrefit.recipes.data import read_rows
from jaxrefit.recipes.trainer import _settings_of

ANSWER = "reward_model.ground_truth"


def verl_rows(numbers):
    return [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"What is {number} + 1?"}],
            "reward_model": {"style": "rule", "ground_truth": str(number + 1)},
            "extra_info": {"index": number, "weight": 0.5},
        }
        for number in numbers
    ]


def write(file, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    return file


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip", "none"])
def test_parquet_gives_the_rows_that_json_gives(tmp_path, compression):
    records = verl_rows(range(150))
    records[1]["prompt"][0]["name"] = "Ann"  # Parquet gives the other messages a null name.
    write(tmp_path / "a.parquet", records, compression=compression, row_group_size=100)
    (tmp_path / "a.json").write_text(json.dumps(records))
    expected = [(record["prompt"], str(index + 1)) for index, record in enumerate(records)]
    for name in ("a.parquet", "a.json"):
        rows = read_rows(tmp_path / name, "prompt", ANSWER, True)
        assert [(row.prompt, row.answer) for row in rows] == expected
        assert rows[149].columns["extra_info"] == {"index": 149, "weight": 0.5}


@pytest.mark.parametrize(
    ("column", "answer"),
    [
        (pa.array([72]), "72"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([Decimal("2.50")]), "2.50"),
        (pa.array(["a"]).dictionary_encode(), "a"),
        (pa.array([float("nan")]), None),
    ],
)
def test_an_answer_of_any_type_arrives_as_the_text_that_was_saved(tmp_path, column, answer):
    nested = pa.StructArray.from_arrays([column], ["answer"])
    table = pa.table({"prompt": ["Hi"], "answer": column, "info": nested})
    pq.write_table(table, tmp_path / "a.parquet")
    for name in ("answer", "Info.Answer"):
        assert read_rows(tmp_path / "a.parquet", "prompt", name, False)[0].answer == answer


def test_a_flattened_table_has_the_same_column_names(tmp_path):
    (tmp_path / "a.csv").write_text(f"prompt,{ANSWER}\nHi,7\n")
    assert read_rows(tmp_path / "a.csv", "prompt", ANSWER, True)[0].answer == "7"


def test_a_missing_column_is_reported_with_the_names_that_would_work(tmp_path):
    file = write(tmp_path / "a.parquet", verl_rows([1]))
    with pytest.raises(jr.RefitError, match=rf"row 1: .*answer_column to one of .*'{ANSWER}'"):
        read_rows(file, "prompt", "answer", True)


def test_a_pattern_reads_its_shards_in_order_and_a_checkpoint_notes_each(tmp_path):
    directory = tmp_path / "job [1]"
    (directory / "data").mkdir(parents=True)
    write(directory / "data/train-00001-of-00002.parquet", verl_rows([2]))
    write(directory / "data/train-00000-of-00002.parquet", verl_rows([0, 1]))
    write(directory / "data/test-00000-of-00001.parquet", verl_rows([9]))
    job = directory / "job.yaml"
    job.write_text("model: {name: a/b}\nsteps: 1\ntask:\n  file: data/train-*.parquet")
    config = load_config(job)
    rows = read_rows(config.task.file, "prompt", ANSWER, True)
    assert [row.answer for row in rows] == ["1", "2", "3"]
    assert rows[2].where.endswith("train-00001-of-00002.parquet: row 1")

    before = _settings_of(config)
    write(directory / "data/train-00001-of-00002.parquet", verl_rows([3]))
    assert _settings_of(config) != before
    with pytest.raises(jr.RefitError, match=r"found a directory.* data/train-\*\.parquet"):
        load_config(job, ["task.file=data"])
    with pytest.raises(jr.RefitError, match="found none at"):
        load_config(job, ["task.file=data/dev-*.parquet"])


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_the_limit_holds_for_all_shards_once_decompressed(tmp_path, monkeypatch, use_dictionary):
    monkeypatch.setattr(data, "_MAX_BYTES", 500_000)
    rows = [{"prompt": "a" * 1000}] * 300
    for name in ("a.parquet", "b.parquet"):
        file = write(tmp_path / name, rows, compression="zstd", use_dictionary=use_dictionary)
        assert file.stat().st_size < 10_000
        assert len(read_rows(file, "prompt", "answer", False)) == 300
    with pytest.raises(jr.RefitError, match="at most 500,000 bytes of data, once decompressed"):
        read_rows(tmp_path / "*.parquet", "prompt", "answer", False)


def test_a_damaged_file_is_named(tmp_path):
    file = write(tmp_path / "a.parquet", verl_rows([1]), write_page_checksum=True)
    whole = file.read_bytes()
    for content in (b"", b"version 1", whole[:-9], whole.replace(b"What", b"Whet")):
        file.write_bytes(content)
        with pytest.raises(jr.RefitError, match=r"a\.parquet: cannot read it as Parquet"):
            read_rows(file, "prompt", ANSWER, True)
