"""extends, overrides, paths, and the way back to YAML."""

import runpy
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_grpo.config import dump_config, load_config, parse_config
from megatron_grpo.errors import InputError
from tests.support import ROOT


def test_later_parents_win_mappings_merge_and_lists_are_replaced(load, tmp_path):
    (tmp_path / "project/a.yaml").write_text("extends: base.yaml\ntrain: {steps: 1, recompute: full}\nseed: 1")
    (tmp_path / "project/b.yaml").write_text("train: {steps: 2}\nrewards: [{function: countdown}]\nseed: 2")
    (tmp_path / "c.yaml").write_text("extends: [project/a.yaml, project/b.yaml]\nseed: 3\ntrain:")
    config = load_config(tmp_path / "c.yaml")
    assert (config.seed, config.train.steps, config.train.recompute) == (3, 2, "full")
    assert [reward.function for reward in config.rewards] == ["countdown"]
    assert config.data.train == str(tmp_path / "project/train.jsonl")  # relative to the file that states it


def test_a_circle_of_parents(load, tmp_path):
    (tmp_path / "project/base.yaml").write_text("extends: run.yaml")
    with pytest.raises(InputError, match=r"base.yaml:1: extends goes in a circle"):
        load()


def test_a_mistake_in_a_parent_names_the_parent(load, tmp_path):
    (tmp_path / "project/base.yaml").write_text("\nsead: 1")
    with pytest.raises(InputError, match=r"base.yaml:2: unknown key sead; did you mean seed"):
        load()


def test_paths_follow_their_source(load, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    text = "rewards: [{function: 'r.py:f'}, {function: 'pkg.mod:f'}]\ndata: {eval: {a: [x.csv, 'hub:o/n:test']}}"
    config = load(text, "data.train=d/*.jsonl", "output_dir=$SCRATCH/run")
    assert [reward.function for reward in config.rewards] == [f"{tmp_path}/project/r.py:f", "pkg.mod:f"]
    assert config.data.eval == {"a": (f"{tmp_path}/project/x.csv", "hub:o/n:test")}
    assert (config.data.train, config.output_dir) == (f"{tmp_path}/cwd/d/*.jsonl", Path("/scratch/me/run"))


def test_a_model_is_a_folder_if_there_is_one(load, tmp_path):
    assert load().model.path == "org/model"
    assert load("model: {path: ./missing}").model.path == f"{tmp_path}/project/missing"
    (tmp_path / "project/org/model").mkdir(parents=True)
    assert load().model.path == f"{tmp_path}/project/org/model"


def test_a_shipped_config_writes_under_the_working_directory(load, tmp_path):
    assert load_config("dapo").output_dir == tmp_path / "cwd/runs/dapo"
    with pytest.raises(InputError, match=r"did you mean countdown\?"):
        load_config("countdwn")


def test_overrides(load):
    config = load(
        "",
        "rewards.0.weight=0.5",
        "rewards[1].function=regex_format",
        "rewards.1.kwargs.pattern='[0-9]+'",
        "optimizer.betas=[0.8, 0.9]",
        "optimizer.betas.1=0.95",
        "checkpoint.every=null",
        "data.prompt_template={q}: a=b # all text",
        "train={steps: 3}",
        "train.steps=4",
    )
    assert (config.rewards[0].weight, config.rewards[1].kwargs) == (0.5, {"pattern": "[0-9]+"})
    assert (config.optimizer.betas, config.checkpoint.every, config.train.steps) == ((0.8, 0.95), None, 4)
    assert config.data.prompt_template == "{q}: a=b # all text"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps", "write dotted.key=value"),
        ("train..steps=1", "write dotted.key=value"),
        ("train.steps=many", "^override train.steps: should be a valid integer, not 'many'$"),
        ("rewards.5.weight=1", "the list has 1 items"),
        ("rewards.weight=1", "put an index before it"),
        ("seed.x=1", "expected one value, not a mapping"),
    ],
)
def test_bad_overrides(load, override, message):
    with pytest.raises(InputError, match=message):
        load("", override)


def test_python_values(load, tmp_path):
    config = parse_config({"extends": "countdown", "output_dir": Path("here"), "train": {"steps": 3}})
    assert (config.output_dir, config.train.steps, config.optimizer.lr) == (tmp_path / "cwd/here", 3, 1e-5)
    with pytest.raises(InputError, match=r"train\.steps: expected a number or text, not True"):
        parse_config({"extends": "countdown", "train": {"steps": True}})


TEXT = st.text() | st.sampled_from(["null", "None", "1e-6", "010", "off", "~", " a ", "a\x85b\u2028", "<<", "1."])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(text=TEXT, value=VALUES)
def test_a_dump_loads_back_equal_from_another_folder(load, tmp_path, text, value):
    values = load().model_dump()
    values["data"] |= {"system_prompt": text, "chat_template_kwargs": {"key": value, text: 1}}
    config = parse_config(values)
    (tmp_path / "dumped.yaml").write_text(dump_config(config), encoding="utf-8")
    assert load_config(tmp_path / "dumped.yaml") == config


def test_the_config_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/config_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run scripts/config_reference.py"
