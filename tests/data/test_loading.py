"""Sources, templates, the evaluation split and the sampler."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import PromptSampler, load_data, sample_seed
from megatron_grpo.errors import InputError
from tests.support.prompts import contents


def test_globs_folders_lists_and_named_sets(tmp_path):
    folder = tmp_path / "set [1]"
    folder.mkdir()
    for name in "ba":
        (folder / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    (folder / "README.md").write_text("about")
    sets = {"folder": str(folder), "list": (f"{folder}/b.jsonl", f"{folder}/a.jsonl")}
    data = load_data(DataConfig(train=f"{folder}/*.jsonl", eval=sets), 0)
    assert contents(data.train) == ["a", "b"]
    assert {name: contents(rows) for name, rows in data.eval.items()} == {"folder": ["a", "b"], "list": ["b", "a"]}
    assert list(load_data(DataConfig(train=str(folder), eval=str(folder)), 0).eval) == ["eval"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{}/trian.jsonl", r"no such file; did you mean train.jsonl\?"),
        ("{}/*.csv", "no file matches"),
        ("{}", "both train and test files"),
        ("{}/openai/gsm8k", "hub:OWNER/NAME:SPLIT"),
        ("generated:sudoku", "the generated sources are"),
        ("hub:a:b:c:d", "write hub:NAME"),
    ],
)
def test_a_wrong_source(tmp_path, source, message):
    (tmp_path / "train.jsonl").touch()
    (tmp_path / "test.jsonl").touch()
    with pytest.raises(InputError, match=message):
        load_data(DataConfig(train=source.format(tmp_path)), 0)


def test_a_data_set_through_datasets(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/test.jsonl").write_text("".join(f'{{"prompt": "p{i}", "n": {i}}}\n' for i in range(4)))
    code = (
        "import sys; from megatron_grpo.data.readers.table_rows import read_hub\n"
        "print(list(read_hub(f'hub:{sys.argv[1]}:default:test[1:3]')))"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}  # read at import
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "repo"], env=offline, text=True)
    assert printed.strip() == str([(1, {"prompt": "p1", "n": 1}), (2, {"prompt": "p2", "n": 2})])


def test_a_template_fills_columns_and_keeps_other_braces(read):
    data = read("a.jsonl", '{"Q": "{x}", "nums": [1, 2]}', prompt_template=r"{q} {nums} \boxed{} {{q}}")
    assert contents(data.train) == [r"{x} [1, 2] \boxed{} {q}"]
    with pytest.raises(InputError, match=r"a.jsonl:1: no column 'b' .*double a brace"):
        read("a.jsonl", '{"q": "x"}', prompt_template=r"{q} \frac{b}{2}")
    with pytest.raises(InputError, match=r"a.jsonl:1: the column 'q'.* is null"):
        read("a.jsonl", '{"q": null}', prompt_template="Solve {q}")


def test_the_split_is_seeded_and_disjoint():
    config = DataConfig(train="generated:addition", eval_split=64)
    first, again, other = (load_data(config, seed) for seed in (0, 0, 1))
    held_out = contents(first.eval["held_out"])
    assert (len(held_out), len(first.train), len({*held_out, *contents(first.train)})) == (64, 236, 300)
    assert held_out == contents(again.eval["held_out"]) != contents(other.eval["held_out"])
    assert first.fingerprint == again.fingerprint != other.fingerprint
    with pytest.raises(InputError, match="leaves nothing to train on"):
        load_data(DataConfig(train="generated:addition", eval_split=300), 0)


def test_the_fingerprint_sees_every_column(read):
    assert read("a.csv", "prompt,answer\na,1").fingerprint != read("a.csv", "prompt,answer\na,2").fingerprint


def test_each_epoch_has_every_prompt_once_in_a_new_order():
    rows = list(map(PromptSampler(10, seed=0, shuffle=True).row, range(30)))
    assert [sorted(rows[start : start + 10]) for start in (0, 10, 20)] == [list(range(10))] * 3
    assert rows[:10] != rows[10:20]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(0, 2**70), st.booleans(), st.integers(1, 50), st.integers(0, 6))
def test_no_prompt_is_ever_an_epoch_ahead(size, seed, shuffle, per_step, count):
    drawn = Counter(dict.fromkeys(range(size), 0))
    for draw in range(per_step * count):
        drawn[PromptSampler(size, seed, shuffle).row(draw)] += 1
        assert max(drawn.values()) - min(drawn.values()) <= 1
    assert (len(drawn), drawn.total()) == (size, per_step * count)


def test_order_and_seeds_never_change():
    """A checkpoint holds only a draw count, so a change here would break every resume."""
    assert [PromptSampler(10, 0, True).row(draw) for draw in range(12)] == [1, 3, 2, 9, 7, 8, 4, 6, 0, 5, 3, 6]
    assert [PromptSampler(3, 0, False).row(draw) for draw in range(4)] == [0, 1, 2, 0]
    assert sample_seed(0, 0, 0) == 8457786023398374469


def test_seeds_are_distinct_and_fit_63_bits():
    values = (0, 1, 11)
    seeds = {sample_seed(a, b, c, stream) for a in values for b in values for c in values for stream in ("train", "e")}
    assert len(seeds) == 54
    assert all(0 <= seed < 2**63 for seed in seeds)
