"""Tables as pandas, Arrow and scripts write them give the rows that were meant, or are refused with the cause."""

import ast
import json

import pyarrow
import pyarrow.parquet
import pytest

from megatron_grpo.data.readers import csv_rows, json_rows, sources, table_rows
from megatron_grpo.errors import InputError
from tests.support.prompts import contents, json_lines, message, parquet

ROWS = [{"q": "a", "answer": "1"}, {"q": "b", "answer": "2"}]
NAN = float("nan")


def pairs(data):
    return [(prompt.content, prompt.columns["answer"]) for prompt in data.train]


@pytest.mark.parametrize("settings", [{"prompt_key": "q"}, {"prompt_template": "{q}"}])
@pytest.mark.parametrize(
    "whole",
    [
        {"q": {"0": "a", "1": "b"}, "answer": {"1": "2", "0": "1"}},
        {"q": ["a", "b"], "answer": ["1", "2"]},
        {"0": ROWS[0], "1": ROWS[1]},
        {"columns": ["q", "answer"], "index": [0, 1], "data": [["a", "1"], ["b", "2"]]},
        {"schema": {"fields": [{"name": "q"}]}, "data": ROWS},
    ],
    ids=["columns", "lists", "index", "split", "table"],
)
def test_every_layout_of_pandas_gives_its_rows(read, whole, settings):
    assert pairs(read("a.json", json.dumps(whole), **settings)) == [("a", "1"), ("b", "2")]


def test_a_column_of_chats_is_rows_and_one_chat_is_a_row(read):
    chat = [message("system", "a"), message("user", "b")]
    assert contents(read("a.json", json.dumps({"prompt": [chat, chat]})).train) == [chat, chat]
    assert contents(read("a.json", json.dumps({"prompt": chat, "tests": [1, 2]})).train) == [chat]


@pytest.mark.parametrize(
    ("whole", "cause"),
    [
        ({"q": "Solve these", "data": [{"x": 1}]}, "one row or a table.*data has 1"),
        ({"q": "Solve these", "week_3": ROWS}, "one row or a table.*week_3 has 2"),
        ({"q": "Solve these", "problems": [{"x": 1}]}, "one row or a table.*problems has 1"),
        ({"q": "Solve these", "hard_questions": [{"text": "a"}]}, "one row or a table.*hard_questions has 1"),
        ({"q": "Solve these", "data": ["1+1", "2+2"]}, "one row or a table.*data has 2"),
        ({"q": "Solve these", "week_3": {"q": ["1+1", "2+2"]}}, "one row or a table.*week_3 has 1"),
        ([{"q": {"0": "a"}, "answer": {"0": 1}}], "a whole table, as pandas"),
        ({"q": ["a", "b"], "answer": ["1"]}, "one row or a table.*q has 2, answer has 1"),
        ({"q": ["a", "b"], "version": 3}, "one row or a table.*q has 2, version has 1"),
        ({"q": NAN}, "the column 'q'.* holds NaN"),
        ([{"q": [1, {"x": NAN}], "answer": 1}], "the column 'q'.* holds NaN"),
    ],
)
def test_what_would_become_a_wrong_prompt_is_refused(read, whole, cause):
    with pytest.raises(InputError, match=f"a.json:1: .*{cause}"):
        read("a.json", json.dumps(whole), prompt_template="Solve {q}")


@pytest.mark.parametrize("between", ["", "\n"])
def test_joined_tables_of_pandas_are_refused(read, between):
    with pytest.raises(InputError, match=r"a.json:1: this row looks like a whole table"):
        read("a.json", between.join([json.dumps({"q": {"0": "a", "1": "b"}})] * 2), prompt_template="Q {q}")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"q": "a", "test": [{"input": 1}], "reward_model": {"ground_truth": "1"}}, ["a"]),
        ({"q": [1, 2], "target": 3}, ["[1, 2]"]),
        ({"q": {"0": "a", "1": "b"}}, ["a", "b"]),
    ],
)
def test_the_only_line_of_json_lines_is_a_row_unless_it_is_pandas_table(read, line, expected):
    assert contents(read("a.jsonl", json_lines([line]), prompt_template="{q}").train) == expected


@pytest.mark.parametrize(
    "line", [{"q": ["a", "b"]}, {"q": ["a", "b"], "answer": "ab"}, {"q": [1], "answer": [2]}, {"q": "a", "data": ROWS}]
)
def test_an_only_line_that_could_be_a_table_is_refused_until_it_stands_in_brackets(read, line):
    with pytest.raises(InputError, match=r"a.jsonl:1: this object could be one row or a table.*put it in \[ \]"):
        read("a.jsonl", json_lines([line]), prompt_template="{q}")
    assert contents(read("a.jsonl", json_lines([[line]]), prompt_template="{q}").train) == [str(line["q"])]


def test_nan_in_another_column_reaches_rewards_as_none(read):
    assert pairs(read("a.jsonl", '{"prompt": "a", "answer": NaN}')) == [("a", None)]


def test_a_nested_value_from_parquet_is_the_one_that_was_written(read):
    rows = [{"q": {"port": "Hull", "legs": [{"to": "Oslo"}]}}, {"q": {"a": 1, "legs": [{"days": 2}]}}]
    data = read("a.parquet", parquet(rows), prompt_template="{q}")
    assert [ast.literal_eval(text) for text in contents(data.train)] == [row["q"] for row in rows]
    assert data.train[0].columns["q"]["a"] is None  # rewards may index it
    assert data.fingerprint[:16] == "dbc02d97bdde8639"  # as stopped runs hold it
    maps = pyarrow.table({"q": pyarrow.array([[("port", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))})
    assert contents(read("a.parquet", parquet(maps), prompt_template="{q}").train) == ["{'port': 1}"]


@pytest.mark.skipif(not hasattr(pyarrow, "json_"), reason="this pyarrow has no JSON type")
def test_values_that_datasets_stored_as_json_text_are_read_back(read):
    texts = pyarrow.array([json.dumps(message("user", "hi"))], pyarrow.json_())
    answers = pyarrow.array(['"1/2"'], pyarrow.json_())
    table = pyarrow.table({"prompt": pyarrow.ListArray.from_arrays([0, 1], texts), "answer": answers})
    assert pairs(read("a.parquet", parquet(table))) == [([message("user", "hi")], "1/2")]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "prompt,answer\na,1\nanswer,prompt\n2,b\n", [("a", "1"), ("b", "2")]),
        ("a.csv", "prompt,answer\na,1\n Prompt,ANSWER\nb,2\n", [("a", "1"), ("b", "2")]),
        ("a.csv", "prompt,answer,row_id\na,1,0\n,Row ID,answer,prompt\n0,1,2,b\n", [("a", "1"), ("b", "2")]),
        (
            "a.csv",
            "prompt,answer\nprompt,6\nIs it a question?,answer\n",
            [("prompt", "6"), ("Is it a question?", "answer")],
        ),
        ("a.csv", "prompt,A,B,C,D,answer\nBlood group,A,B,AB,O,C\n", [("Blood group", "C")]),
        ("a.csv", "prompt,A,B,C,D,answer\nVowel,A,B,Q,D,E\n", [("Vowel", "E")]),
        ("a.csv", "prompt,answer\nOpposite of question,answer\n", [("Opposite of question", "answer")]),
        ("a.csv", "prompt,answer\nanswer,Antwort\nWhy,question\n", [("answer", "Antwort"), ("Why", "question")]),
        ("a.csv", "prompt,answer\ntask_1,ans_1\nmy task,my answer\n", [("task_1", "ans_1"), ("my task", "my answer")]),
        ("a.csv", ",prompt,answer\n0,a,1\nUnnamed: 0,answer,prompt\n0,2,b\n", [("a", "1"), ("b", "2")]),
        ("a.csv", "Unnamed: 0,prompt,answer\n0,a,1\n,answer,prompt\n0,2,b\n", [("a", "1"), ("b", "2")]),
        ("a.csv", 'prompt,answer\na,1\nprompt, "answer"\nb, "2, 3"\n', [("a", "1"), ("b", "2, 3")]),
        ("a.csv", "prompt, answer\na, 1\nprompt,answer\n b,2\n", [("a", "1"), (" b", "2")]),
        ("a.csv", 'prompt,answer,"notes, misc"\n  a, 1,x\n', [("  a", " 1")]),
        ("a.csv", 'prompt, answer, "notes, misc"\na, "1, 2", x\n', [("a", "1, 2")]),
        ("a.tsv", 'prompt\tanswer\n"Hi" means?\t1\n"Bye"\t2\n', [('"Hi" means?', "1"), ('"Bye"', "2")]),
        ("a.tsv", 'prompt\tanswer\n"a, b"\t1\n', [("a, b", "1")]),
        ("a.tsv", 'prompt\tanswer\n"a, b"\t1,000\nc\t"d, e"\n', [("a, b", "1,000"), ("c", "d, e")]),
        ("a.tsv", 'prompt\tanswer\n"a\nb"\t1\n"c"\t2\n', [("a\nb", "1"), ("c", "2")]),
        ("a.tsv", '"prompt"\t"answer"\n"a"\t1\n', [("a", "1")]),
    ],
)
def test_a_table_gives_its_rows_as_meant(read, name, text, expected):
    assert pairs(read(name, text)) == expected


def test_the_space_after_an_unnamed_index_column_counts(read):
    assert contents(read("a.csv", ', prompt\n0, a\n1, "b, c"\n').train) == ["a", "b, c"]
    assert pairs(read("a.csv", ",prompt, answer\n0,a, 1\n")) == [("a", "1")]
    with pytest.raises(InputError, match=r"a\.csv:1: only some of this header's"):
        read("a.csv", ", prompt,answer\n0, a,1\n")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        *(
            ("a.csv", f"prompt,answer\na,1\n{second}\nb,2\n", ":3: .*the header of a second table")
            for second in (
                *("question,answer", "Prompt,Answer (gold)", "Problem,Solution", "problem,final_answer"),
                *("prompts,answers", "Q,A", "Frage,answer", "Problem text,shortAnswer"),
            )
        ),
        ("a.csv", "prompt,answer,id\na,1,0\nprompt,solution,level\n", ":3: .*the header of a second table"),
        ("a.tsv", 'prompt\tanswer\na\t1\n"Hi"\t2\n', ":3: the quotes in .* may be text"),
        ("a.tsv", 'prompt\tanswer\n"Hi\t1\nBye"\t2\n', ":2: the quotes in .* may be text"),
        ("a.tsv", 'prompt\tanswer\n"Hi, you"\t1\nso, then\t2\n', ":2: the quotes in .* may be text"),
    ],
)
def test_a_table_that_reads_two_ways_is_refused(read, name, text, cause):
    with pytest.raises(InputError, match=name + cause):
        read(name, text)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('"What is 1+1?"\t2\n"a; b"\t"c"\n', [("What is 1+1?", "2"), ("a; b", "c")]),
        ('a\t"l1\nl2\tx"\n', [("a", "l1\nl2\tx")]),
    ],
)
def test_needless_quotes_in_a_tsv_file_are_refused_until_the_header_has_them_too(read, rows, expected):
    with pytest.raises(InputError, match=r"a.tsv:2: the quotes in .* put the names in the header in quotes"):
        read("a.tsv", f"prompt\tanswer\n{rows}")
    assert pairs(read("a.tsv", f'"prompt"\t"answer"\n{rows}')) == expected


def repeated(value, count):
    return pyarrow.DictionaryArray.from_arrays([0] * count, [value])


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (repeated("x" * 100_000, 200), {}),
        (pyarrow.ListArray.from_arrays([0, 200], repeated("x" * 100_000, 200)), {}),
        (pyarrow.StructArray.from_arrays([[1] * 200, repeated("x" * 100_000, 200)], ["n", "text"]), {}),
        (pyarrow.ListArray.from_arrays([0, 500_000], pyarrow.repeat(0, 500_000)), {}),
        (pyarrow.repeat("a", 100_000), {}),
        (pyarrow.repeat("x" * 10_000, 2000), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        (pyarrow.repeat(pyarrow.scalar(b"x" * 10_000, pyarrow.binary(10_000)), 2000), {}),
    ],
    ids=["dictionary", "list", "struct", "numbers", "rows", "prefixes", "fixed"],
)
def test_a_small_parquet_file_that_stands_for_a_huge_table_is_refused(read, monkeypatch, column, options):
    monkeypatch.setattr(table_rows, "_SMALL_BYTES", 10 << 20)
    content = parquet(pyarrow.table({"prompt": column}), compression="zstd", store_schema=False, **options)
    with pytest.raises(InputError, match="may expand 10,000 times, to 4 GiB at most"):
        read("a.parquet", content)


def test_rows_of_parquet_may_share_a_long_system_prompt(tmp_path):
    table = pyarrow.table({"prompt": list(map(str, range(200_000))), "system": repeated("x" * 6000, 200_000)})
    (path := tmp_path / "a.parquet").write_bytes(parquet(table, compression="zstd", store_schema=False))
    assert path.stat().st_size < 1_000_000
    table_rows.check_size(path, pyarrow.parquet.ParquetFile(path))


@pytest.mark.parametrize("column", ["tools", "prompt"])
def test_a_huge_list_written_as_text_is_refused_unparsed(read, column):
    row = {"prompt": "a", column: "[{'role': 'user'}" + ", {}" * (1 << 20) + "]"}
    with pytest.raises(InputError, match=r"a.jsonl:1: .* over the limit of 4 MiB"):
        read("a.jsonl", json_lines([row]))


@pytest.mark.parametrize(("name", "reader"), [("a.jsonl", json_rows), ("a.csv", csv_rows)])
def test_an_endless_line_is_refused(read, monkeypatch, name, reader):
    monkeypatch.setattr(reader, "MAX_LINE", 100)
    with pytest.raises(InputError, match=f"{name}:2: a line may hold 100 characters"):
        read(name, '{"prompt": "a"}\n' + "x" * 101)
    assert len(read("one_line.json", json.dumps([{"prompt": "a"}] * 50)).train) == 50


def test_running_out_of_memory_names_the_source(read, monkeypatch):
    monkeypatch.setattr(sources, "read_json", lambda *_: bytearray(1 << 62))
    with pytest.raises(InputError, match=r"a.jsonl: the rows do not fit in the memory"):
        read("a.jsonl", json_lines(ROWS))
