"""Files as people save them read the same as clean ones, or are refused with the cause."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import load_data
from megatron_grpo.errors import InputError
from tests.support.prompts import parquet

ROWS = [{"prompt": 'Say "é", twice;\nok', "answer": "007"}, {"prompt": "a\u2028b", "answer": "NA"}]
EXPECTED = [(row["prompt"], row["answer"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer"), rows=EXPECTED):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def pairs(data):
    return [(prompt.content, prompt.columns["answer"]) for prompt in data.train]


SPELLINGS = {
    "clean.jsonl": JSONL,
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16_unmarked.jsonl": JSONL.encode("utf-16-le"),
    "utf16_big.jsonl.gz": gzip.compress(JSONL.encode("utf-16-be")),
    "utf16_unmarked.csv": table().encode("utf-16-be"),
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in JSONL.split("\n")),
    "upper.JSONL.GZ": gzip.compress(JSONL.encode()),
    "case.jsonl": JSONL.replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"'),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": [1], "data": ROWS, "more": 2}, indent=1),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "clean.csv": table(),
    "excel.CSV": ("\ufeff" + table(";", (" Prompt", "Answer ")) + ";\n\n").replace("\n", "\r\n"),
    "title.csv": "sep=;\nMy prompts, week 3;\n\n" + table(";"),
    "index.csv": table(header=("", "prompt", "answer", ""), rows=[(i, *row, "") for i, row in enumerate(EXPECTED)]),
    "joined.csv": table(rows=EXPECTED[:1]) + "\ufeff" + table(rows=EXPECTED[1:]),
    "mac.csv": table().replace("\n", "\r"),
    "tabs.csv": table("\t"),
    "clean.tsv": table("\t"),
    "unicode.txt": table("\t").encode("utf-16"),
    "clean.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_reads_the_same(read, name):
    data = read(name, SPELLINGS[name])
    assert pairs(data) == EXPECTED
    assert data.fingerprint == read("reference.jsonl", JSONL).fingerprint


def test_values_are_unchanged(read, tmp_path):
    rows = ['{"prompt": "a\u2028b", "answer": 42}', "", '{"prompt": "c", "answer": "1/2"}', "  "]
    data = read("a.jsonl", "\ufeff" + "\r\n".join([*rows, '{"prompt": "d", "answer": "007"}']))
    assert pairs(data) == [("a\u2028b", 42), ("c", "1/2"), ("d", "007")]
    assert [prompt.origin for prompt in data.train] == [f"{tmp_path}/a.jsonl:{line}" for line in (1, 3, 5)]


CELL = st.text(st.sampled_from(list('ab0 ,;\t|"\n\\é\u2028')), max_size=8)


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(rows=st.lists(st.tuples(CELL.filter(str.strip), CELL), min_size=1, max_size=4), mark=st.sampled_from(",;\t|"))
def test_any_table_reads_back(read, rows, mark):
    assert pairs(read("a.csv", table(mark, rows=rows))) == rows


GOOD = '{"prompt": "a"}\n'
BROKEN = {
    "cut.jsonl": (GOOD * 2 + '{"prompt": "b\n' + GOOD, ":3: not valid JSON"),
    "first.jsonl": ('{"prompt": "b\n' + GOOD, ":1: not valid JSON"),
    "second.jsonl": (GOOD + "oops\n" + GOOD, ":2: not valid JSON"),
    "list.jsonl": (GOOD * 2 + "[1]\n", ":3: a row must be an object"),
    "twice.jsonl": (GOOD + '{"prompt": "a", "prompt": "b"}', ":2: 'prompt' is given twice"),
    "twins.jsonl": ('{"prompt": "a", "x": 1, "X": 2}', ":1: the columns 'x' and 'X' differ only in case"),
    "key.jsonl": (GOOD + '{"promt": "a"}', ":2: no column 'prompt' among promt .*data.prompt_key"),
    "empty.jsonl": (GOOD + '{"prompt": " "}', ":2: the prompt is empty"),
    "number.jsonl": (GOOD + '{"prompt": 5}', ":2: the column 'prompt' must hold text"),
    "role.jsonl": ('{"prompt": [{"role": "human", "content": "a"}]}', ":1: the role 'human' is not one of"),
    "image.jsonl": ('{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', ":1: the row has 1 image part"),
    "surrogate.jsonl": ('{"prompt": "\\ud83d"}', ":1: the prompt has half a surrogate pair"),
    "deep.jsonl": (GOOD + '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", ":2: a row may nest 64 levels"),
    "deeper.json": ("[" * 100_000, ":1: a row may nest 64 levels"),
    "row.json": ('[\n{"prompt": "a"},\n\n{"prompt": null}\n]', ":4: the prompt is empty"),
    "cut.json": ('[\n{"prompt": "a"},\n{"prompt": "b"}', ":3: not valid JSON"),
    "latin.csv": ("prompt\na\ncafé\n".encode("cp1252"), ":3: this is not UTF-8"),
    "late.csv": (("prompt\n" + "a row\n" * 5000 + "é\n").encode("cp1252"), ":5002: this is not UTF-8"),
    "long.csv": ('prompt,answer\n"a\nb",1\nc,1,000\n', ":4: the header has 2 cells, and this row 3"),
    "short.csv": ("prompt,answer\na\n", ":2: the header has 2 cells, and this row 1"),
    "quote.csv": ('prompt,answer\na,1\n"b,2\nc,3\n', ":3: cannot read this row"),
    "header.csv": ("question,answer\na,1\n", ":1: found no header with the column 'prompt'; this line has question"),
    "twice.csv": ("prompt,a,a\nx,1,2\n", ":1: the column 'a' is there twice"),
    "none.csv": ("prompt\n", ": has no rows"),
    "none.jsonl": ("\n", ": has no rows"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], ": this gzip file is damaged"),
    "bomb.jsonl.gz": (gzip.compress(b" " * (20 << 20)), ": a gzip file may expand 200 times"),
    "cut.parquet": (parquet(ROWS)[:-20], ": cannot read this as Parquet"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", ": this is a Git LFS pointer"),
    "no_extension": (JSONL, ": its name must tell its format"),
    "spaces.csv": ("prompt,answer, notes\na,1, x\n", ":1: only some of this header's ',' have a space"),
    "twice.json": ('[{"prompt": "a"},\n{"prompt": "a", "prompt": "b"}]', ":2: 'prompt' is given twice"),
    "wrapped.json": ('{"data": [{"prompt": "a"}, 5]}', ":2: a row must be an object"),
    "book.xlsx": (b"PK\x03\x04", ": this is a spreadsheet"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line(read, tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"^{tmp_path / name}{message}"):
        read(name, content)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.truncate(5 << 30)
    with pytest.raises(InputError, match="4 GiB at most"):
        load_data(DataConfig(train=str(tmp_path / "a.jsonl")), 0)


def test_messages_from_parquet_and_from_a_cell(read):
    messages = [{"role": "user", "content": "hi"}]
    row = {"prompt": [messages[0] | {"name": None}], "reward_model": {"style": "rule", "ground_truth": "7"}}
    prompt = read("verl.parquet", parquet([row])).train[0]
    assert (prompt.content, prompt.columns) == (messages, {"reward_model": row["reward_model"]})
    cells = table(rows=[(json.dumps(messages), "1"), (repr(messages), "2")])
    assert pairs(read("chat.csv", cells)) == [(messages, "1"), (messages, "2")]


def test_every_row_has_every_column_in_both_spellings(read):
    data = read("a.jsonl", '{"prompt": "a", "goldAnswer": 1}\n{"prompt": "b", "x": 2}')
    assert [prompt.columns for prompt in data.train] == [
        {"goldanswer": 1, "goldAnswer": 1, "x": None},
        {"goldanswer": None, "goldAnswer": None, "x": 2},
    ]


@pytest.mark.parametrize(("name", "form"), [("a.json", "[{}]"), ("a.jsonl", "{}")])
def test_one_row_with_a_list_of_objects_is_not_a_wrapper(read, name, form):
    data = read(name, form.format('{"task": "a", "cases": [{"input": 1}]}'), prompt_key="task")
    assert [(prompt.content, prompt.columns["cases"]) for prompt in data.train] == [("a", [{"input": 1}])]
