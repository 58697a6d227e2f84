"""Failing rewards, overlong prompts and bad flags, through the whole program."""

import json

import pytest

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from megatron_grpo.errors import RunError

REWARDS = """\
def by_prompt(prompts):
    return {"none": [-1, -1, None], "nan": [0, 1, float("nan")]}[prompts[0]]
"""


@pytest.fixture
def train(one_layer_model, tmp_path):
    def train(*prompts):
        (tmp_path / "r.py").write_text(REWARDS)
        (tmp_path / "d.csv").write_text("\n".join(["prompt", *prompts]))
        values = {
            "output_dir": tmp_path / "run",
            "model": {"path": one_layer_model},
            "data": {"train": tmp_path / "d.csv", "shuffle": False},
            "rewards": [{"function": f"{tmp_path}/r.py:by_prompt"}],
            "rollout": {"prompts_per_step": 3, "group_size": 3, "max_new_tokens": 4},
            "train": {"steps": 1},
            "checkpoint": {"every": None},
        }
        megatron_grpo.train(parse_config(values))

    return train


def test_samples_with_no_score_are_masked_and_counted(train, tmp_path):
    train("none", "nan", "raise")
    samples = [json.loads(line) for line in (tmp_path / "run/rollouts/step-000001.jsonl").read_bytes().splitlines()]
    expected = [0, 0, None, pytest.approx(-0.7071, abs=1e-4), pytest.approx(0.7071, abs=1e-4), *[None] * 4]
    assert [sample["advantage"] for sample in samples] == expected
    assert "KeyError: 'raise'" in samples[-1]["failures"]["by_prompt"]
    metrics = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert (metrics["reward"], metrics["reward_failures"], metrics["unscored"]) == ((-1 - 5) / 9, 4, 5)  # each as -1


def test_a_step_where_all_fail_stops_the_run(train):
    with pytest.raises(RunError, match="KeyError: 'raise'"):
        train("raise")


def test_an_overlong_last_row_stops_the_run_before_step_1(train, tmp_path):
    with pytest.raises(RunError, match=r"d.csv:11: this prompt has 3,000 tokens"):
        train(*["none"] * 9, "x" * 3000)
    assert not list(tmp_path.glob("run/rollouts/*"))


@pytest.mark.parametrize("line", ["verify gsm8k --tolerance 0", "export run model --shard-mib inf"])
def test_a_number_out_of_range_is_refused(line, capsys):
    assert main(line.split()) == 2
    assert f"{line.split()[-2]} must be a number above 0" in capsys.readouterr().err
