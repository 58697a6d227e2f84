"""What rewards are told by a run and what it records of them, and what `check` says of them."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import megatron_grpo
from megatron_grpo.chat.codec import Codec
from megatron_grpo.check.rewards import try_rewards
from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from megatron_grpo.config.sections.rewards import RewardConfig
from megatron_grpo.data import load_data
from megatron_grpo.errors import InputError
from megatron_grpo.records import Prompt
from megatron_grpo.rewards import Scorer
from megatron_grpo.rollout.task import Task
from megatron_grpo.session.scorable import find_unscorable
from tests.support.recorded import write_jsonl
from tests.support.rewards.scoring import HABITS


@pytest.fixture
def config(tiny_model, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"row {row}", "answer": "1"} for row in range(8)])
    return {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": str(tiny_model("llama"))},
        "data": {"train": str(rows), "eval": {"test": str(rows)}, "system_prompt": "Be brief."},
        "rewards": [
            {"function": f"{HABITS}:annealed"},
            {"function": f"{HABITS}:roles", "as_messages": True, "weight": 0},
            {"function": f"{HABITS}:compute_score", "weight": 0},
        ],
        "rollout": {"prompts_per_step": 2, "group_size": 2, "max_new_tokens": 4},
        "train": {"steps": 2},
        "checkpoint": {"every": None},
    }


def test_a_run_gives_rewards_its_progress_and_records_what_they_log(config, tmp_path):
    megatron_grpo.train(config)
    steps, evaluations = (
        [json.loads(line) for line in (tmp_path / "run" / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "eval.jsonl")
    )
    names = "global_step", "max_steps", "epoch", "num_train_epochs"
    assert [[step[f"logged/annealed/{name}"] for name in names] for step in steps] == [[0, 2, 0, 1], [1, 2, 0.25, 1]]
    assert [each["logged/annealed/global_step"] for each in evaluations] == [0, 2]
    assert steps[0]["reward/roles"] == 12  # a system message, the user's, and a reply
    sample = json.loads((tmp_path / "run/rollouts/step-000001.jsonl").read_bytes().splitlines()[1])
    assert sample["extras"] == {"compute_score/pred": sample["completion"]}
    assert evaluations[0]["logged/compute_score/acc"] == 0


def test_check_shows_what_rewards_log_and_refuses_a_factory_without_its_argument(config, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    assert main(["check", str(tmp_path / "run.yaml")]) == 0
    printed = capsys.readouterr().out
    assert "'1' gets 1 (annealed 1, roles 12 × 0, compute_score 1 × 0)" in printed
    assert "Metrics: logged/annealed/global_step" in printed
    assert main(["check", str(tmp_path / "run.yaml"), f"rewards.0.function={HABITS}:get_length_reward"]) == 2
    assert "get_length_reward needs 'per_character' under kwargs" in capsys.readouterr().err
    assert main(["check", str(tmp_path / "run.yaml"), "checkpoint.every=1", "checkpoint.best=eval/test/rewrd"]) == 2
    assert "did you mean eval/test/reward?" in capsys.readouterr().err


def test_check_tries_each_source_of_a_mixture_however_small(tiny_model, config):
    rows = [Prompt("p", {"answer": "1"}, "a:1", source="math")] * 5000 + [Prompt("p", {}, "a:2", source="chat")]

    def tried(**settings):
        parsed = parse_config(config).model_copy(update={"rewards": [RewardConfig(function="exact_match", **settings)]})
        with Scorer(parsed.rewards, parsed.scoring) as scorer:
            data = SimpleNamespace(train=rows, eval={})
            return try_rewards(parsed, Task(Codec(tiny_model("llama"), parsed.data), data, scorer, 100, {}, None))

    with pytest.raises(InputError, match=r"a:2: .*needs the column 'answer'.* If it is not for chat, list the others"):
        tried()
    lines, warnings = tried(sources=["math"])
    assert lines[0] == "'1' gets 1 (exact_match 1)"
    assert lines[2] == "On a:2, of the source chat:"
    assert lines[3].endswith("masked (no function has chat among its sources)")
    assert warnings == ["a:2: no completion gets a score, so all would be masked (1 of the 1 prompts tried)"]


def test_a_source_with_no_gold_answers_is_refused_before_step_1(config, tmp_path):
    rows = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "p", "final_answer": "1"}])
    mixture = {"good": {"path": config["data"]["train"]}, "other": {"path": rows, "weight": 3}}
    with pytest.raises(InputError, match=r"data\.mixture\.other: no row of .*other\.jsonl has a value under 'answer'"):
        megatron_grpo.train(config | {"data": {"mixture": mixture}, "rewards": ["exact_match"]})
    assert not (tmp_path / "run").exists()


JUDGE = {"function": "judge", "kwargs": {"url": "http://127.0.0.1:1", "model": "m", "prompt": "{answer} {completion}"}}
GRADED = f"{HABITS}:graded_if_gold"


@pytest.mark.parametrize(
    ("rewards", "columns", "message"),
    [
        (["math_answer"], {"answer": " ", "solution": []}, "'answer' or 'solution' or 'ground_truth', which math_"),
        (["math_answer"], {"reward_model": {"ground_truth": 0}}, None),
        (["math_answer", "think_answer_format"], {}, "which math_answer needs"),
        (["exact_match"], {"solution": "1"}, "'answer', which exact_match needs"),
        (["exact_match", "tests.support.custom:always_one"], {}, None),
        ([JUDGE], {}, "'answer', which judge needs"),
        ([GRADED], {}, "'answer', without which the rewards give no score"),
    ],
)
def test_each_file_must_have_what_its_rewards_need(config, tiny_model, tmp_path, rewards, columns, message):
    rows = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "p", **columns}] * 2)
    data = {"train": (files := [config["data"]["train"], rows]), "eval": {"test": files}}
    rewards = [each if isinstance(each, dict) else {"function": each} for each in rewards]
    parsed = parse_config(config | {"data": data, "rewards": rewards})
    needs_workers = any(":" in each["function"] for each in rewards)
    with (
        Scorer(parsed.rewards, parsed.scoring) if needs_workers else nullcontext(SimpleNamespace(weights={})) as scorer
    ):
        task = Task(Codec(tiny_model("llama"), parsed.data), load_data(parsed.data, 0), scorer, 100, {}, None)
        problems = list(find_unscorable(parsed, task, with_training=True))
    places = ["data.train", "the evaluation set test"] if message else []
    assert [problem.partition(":")[0] for problem in problems] == places
    assert all(rows in problem and message in problem for problem in problems)
