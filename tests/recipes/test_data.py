"""Data files as people save them give the same rows, or a message with the line and the cause."""

import os

import pytest

import jaxrefit as jr
from jaxrefit.recipes.data import read_rows

ROWS = [('Say "é", twice', "1"), ("a;b\nc", "2.5")]
CSV = 'prompt,answer\n"Say ""é"", twice",1\n"a;b\nc",2.5\n'
JSONL = '{"prompt": "Say \\"é\\", twice", "answer": 1}\n{"prompt": "a;b\\nc", "answer": "2.5"}\n'
MESSAGES = '[{"role": "user", "content": "Hi"}]'


def read(tmp_path, name, content, needs_answer=True):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(tmp_path / name, "prompt", "answer", needs_answer)


def delimited(delimiter):
    return (
        CSV.replace("t,a", f"t{delimiter}a")
        .replace('",1', f'"{delimiter}1')
        .replace('",2', f'"{delimiter}2')
    )


SAVED = {
    "clean.csv": CSV,
    "byte-order mark.csv": CSV.encode("utf-8-sig"),
    "utf-16.txt": delimited("\t").encode("utf-16"),
    "windows.CSV": CSV.replace("\n", "\r\n"),
    "old mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": delimited(";"),
    "spaces.csv": delimited(", "),
    "tabs.tsv": delimited("\t"),
    "title.csv": '"My prompt; and answer" list, 5" wide\nsep=,\n\n' + CSV,
    "letter case.csv": CSV.replace("prompt,answer", " Prompt ,ANSWER"),
    "blank rows.csv": "\n" + CSV.replace("1\n", "1\n\n,\n  \n") + ",,\n",
    "empty columns.csv": CSV.replace("answer\n", "answer,,\n").replace("1\n", "1,,\n"),
    "one stray comma.csv": CSV.replace("1\n", "1,\n"),
    "a comma after each row.csv": 'prompt,answer,note\n"Say ""é"", twice",1,,\n"a;b\nc",2.5,x,\n',
    "index column.csv": "," + CSV.replace('\n"', '\n7,"'),
    "joined.csv": CSV.replace("1\n", "1\nprompt,answer\n"),
    "from markdown.csv": f"```csv\n{CSV}```\n",
    "from markdown.jsonl": f"\n```\n{JSONL}```",
    "clean.jsonl": JSONL,
    "windows.jsonl": ("\n" + JSONL.replace("\n", "\n\n")).replace("\n", "\r\n").encode("utf-8-sig"),
    "letter case.ndjson": JSONL.replace("prompt", "Prompt").rstrip(),
    "array.json": "[\n" + JSONL.replace("}\n{", "},\n{") + "]",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, name):
    assert [(row.prompt, row.answer) for row in read(tmp_path, name, SAVED[name])] == ROWS


def test_messages_are_read_from_json_and_from_a_cell(tmp_path):
    cell = MESSAGES.replace('"', '""')
    for name, content in {
        "a.jsonl": f'{{"prompt": {MESSAGES}}}',
        "b.jsonl": f'{{"prompt": {MESSAGES.replace("user", " User")}}}',
        "a.csv": f'prompt\n"{cell}"',
    }.items():
        (row,) = read(tmp_path, name, content, needs_answer=False)
        assert (row.prompt, row.answer) == ([{"role": "user", "content": "Hi"}], None)


def test_a_row_keeps_its_other_columns_and_a_line_separator(tmp_path):
    (row,) = read(tmp_path, "a.jsonl", '{"prompt": "a\u2028b", "answer": 0, "tests": [1]}')
    assert (row.prompt, row.answer, row.columns["tests"]) == ("a\u2028b", "0", [1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "One, two,3", ":5: expected 2 cells, as in the header, found 3. Put"),
        ("a.csv", "prompt,answer,note\na,1,\nOne, two,3,\n", ":3: expected 3 cells, .* found 4"),
        ("a.csv", CSV + "Total: 2", ":5: expected a value under 'answer', found only .*Total: 2"),
        ("a.csv", CSV + "TOTAL,3.5", ":5: .* found 'TOTAL', which looks like .* row of totals"),
        ("a.csv", CSV + '"open,3\nmore,4\n', ":5: cannot read this row as CSV"),
        ("a.csv", "Title\n" + CSV + ",3", ":6: expected a value under 'prompt'"),
        ("a.csv", CSV.encode("cp1252"), ":2: expected UTF-8 text, found the byte 0xe9"),
        (
            "a.csv",
            "Title\nquestion;answer\na;b",
            r"found \['question', 'answer'\].*task.prompt_col",
        ),
        ("a.csv", "prompt,answer,answer\na,b,c", ":2: expected one column named 'answer', found 2"),
        ("a.csv", "prompt,answer\n", "expected at least one row"),
        ("a.csv", "", "expected a header .* found no text"),
        ("a.csv", "prompt,answer\n\"[{'role': 'user'}]\",1", ":2: expected a prompt that is text"),
        ("a.jsonl", JSONL + '{"prompt": "cut', ":3: .*Unterminated string starting at column 12"),
        ("a.jsonl", JSONL + "[1]", r":3: expected a JSON object, found \[1\]"),
        ("a.jsonl", '{"prompt": "a", "answer": NaN}', ":1: expected a value under 'answer'"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', ":1: .*has the key 'prompt' twice"),
        ("a.jsonl", '{"prompt": [{"role": "user"}], "answer": 1}', ":1: expected a prompt that"),
        ("a.jsonl", '{"prompt": "\\ud800", "answer": 1}', ":1: .*half of a surrogate pair"),
        (
            "a.jsonl",
            f'{{"prompt": {MESSAGES.replace("user", "assistant")}, "answer": 1}}',
            ":1: .*the last one is the assistant's",
        ),
        ("a.json", "[" * 100_000, ":1: expected one JSON object on each line"),
        ("a.xlsx", "PK", "Save the data as Parquet, JSON Lines or CSV"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_file_that_is_wrong_or_ambiguous_is_refused_with_its_line(
    tmp_path, name, content, message
):
    with pytest.raises(jr.RefitError, match=message) as caught:
        read(tmp_path, name, content)
    assert str(caught.value).startswith(str(tmp_path / name))


def test_a_no_break_space_in_a_prompt_stays_and_is_reported(tmp_path, caplog):
    rows = read(tmp_path, "a.csv", "prompt,answer\na b,1\na\xa0b,2\ne\u0301,3\n")
    assert "a.csv:4: the prompt has an accent" in caplog.text
    assert rows[1].prompt == "a\xa0b" and "a.csv:3: the prompt has a no-break space" in caplog.text


def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "a.csv").touch()
    os.truncate(tmp_path / "a.csv", 50 << 30)
    with pytest.raises(jr.RefitError, match="expected at most 1,073,741,824 bytes"):
        read_rows(tmp_path / "a.csv", "prompt", "answer", needs_answer=True)
