"""An episode that runs out is scored, and a step with no score stops the run with its causes."""

import pytest

import megatron_grpo
from megatron_grpo.errors import RunError
from megatron_grpo.records import AGENT, Score
from megatron_grpo.rollout.shaping import score_unfinished
from tests.support.recorded import write_jsonl
from tests.support.runs import Run

CLIENTS = "tests.support.agents.clients"


@pytest.fixture
def config(tiny_model, tmp_path):
    def config(function, **agent):
        return {
            "output_dir": str(tmp_path / "run"),
            "model": {"path": str(tiny_model("qwen3"))},
            "data": {"train": write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"row {n}"} for n in range(4)])},
            "agent": {"function": f"{CLIENTS}:{function}", "max_turns": 2} | agent,
            "rollout": {"prompts_per_step": 2, "group_size": 6, "max_new_tokens": 4},
            "train": {"steps": 1},
        }

    return config


def test_an_agent_that_runs_out_of_turns_is_scored_and_trained_against(config):
    megatron_grpo.train(settings := config("loops_by_chance"))
    run = Run(settings)
    ran_out = {(line["group"], line["episode"]) for line in run.rollouts if line["reward"] == 0}
    (metrics,) = run.metrics
    assert 0 < len(ran_out) < 12
    assert metrics["reward"] == metrics["reward/loops_by_chance"] == pytest.approx(1 - len(ran_out) / 12)
    assert (metrics["unscored"], metrics["agent_failures"], metrics["grad_norm"] > 0) == (0, 0, True)
    assert all(any(line["loss_mask"]) for line in run.rollouts)


def own(reward):
    return Score(reward, {"solve": reward})


@pytest.mark.parametrize(
    ("finished", "unfinished", "setting", "expected"),
    [
        (own(1.0), own(None), None, own(0.0)),
        (own(-2.0), own(None), None, own(-2.0)),
        (own(None), own(None), None, own(0.0)),
        (own(-2.0), own(None), -1.0, own(-1.0)),
        (own(1.0), own(0.5), -1.0, own(0.5)),
        (own(-2.0), Score(None, failures={AGENT: "x"}), None, Score(-2.0, {"solve": -2.0}, {AGENT: "x"})),
        (
            Score(-1.5, {"format": 0.5, "solve": -2.0}),
            Score(0.25, {"format": 0.25, "solve": None}),
            None,
            Score(-1.75, {"format": 0.25, "solve": -2.0}),
        ),
    ],
)
def test_it_gets_the_setting_or_else_zero_or_its_groups_lowest(finished, unfinished, setting, expected):
    assert score_unfinished([finished, unfinished], [False, True], "solve", setting) == [finished, expected]


def test_a_step_with_no_score_stops_the_run_with_each_cause_and_its_traceback(config):
    with pytest.raises(RunError, match="step 1: none of the 12 episodes has a reward") as raised:
        megatron_grpo.train(config("fails_in_three_ways"))
    text = str(raised.value)
    for cause in ("the agent: KeyError: 'lost'", "the agent: ZeroDivisionError", "returned {'points': 1}"):
        assert text.count(cause) == 1
    assert text.count("Traceback (most recent call last)") == text.count("in fails_in_three_ways") == 2
    assert "returned None" not in text
