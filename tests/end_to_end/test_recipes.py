import json
import math
import runpy
from pathlib import Path

import pytest

import megatron_grpo
from megatron_grpo.config import load_config, parse_config, shipped_configs
from megatron_grpo.models import open_model
from megatron_grpo.records import Occasion
from megatron_grpo.report import render_report
from tests.support import ROOT
from tests.support.agents.stage import Script, opening, staged
from tests.support.hub_folders import gpt_oss_in_mxfp4
from tests.support.recorded import read_jsonl
from tests.support.sweep import swept_after

RECIPES = ["gsm8k", "grpo", "dr_grpo", "dapo", "gspo", "countdown", "ab_token_mean", "ab_micro_batch_mean"]
WEIGHTS = runpy.run_path(str(ROOT / "scripts/reduction_weights.py"))


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_loads(name):
    assert load_config(name).output_dir.is_relative_to(Path.cwd())


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_for_two_steps(name, one_layer_model, questions, tmp_path):
    # A random model never solves a task, so one more reward gives its groups something to learn.
    (tmp_path / "noise.py").write_text("def noise(completion_ids): return [ids[0] / 100 for ids in completion_ids]")
    recipe = load_config(name)
    updates = min(recipe.algorithm.updates_per_step, 2)
    overrides = {
        "output_dir": tmp_path / "run",
        "model.path": one_layer_model,
        "data.train": "generated:countdown:12" if recipe.data.train.startswith("generated") else questions,
        "data.eval_split": 2,
        f"rewards.{len(recipe.rewards)}.function": f"{tmp_path}/noise.py:noise",
        "rollout": "{prompts_per_step: 2, group_size: 3, max_new_tokens: 6}",
        "algorithm.updates_per_step": updates,
        "algorithm.overlong_buffer": min(recipe.algorithm.overlong_buffer, 2),
        "train.steps": 2,
        "checkpoint.every": "null",
    }
    megatron_grpo.train(load_config(name, [f"{key}={value}" for key, value in overrides.items()]))

    metrics = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in metrics] == [1, 2]
    for record in metrics:
        assert math.isfinite(record["loss"])
        assert record["grad_norm"] > 0
        assert record["reward_failures"] == record["unscored"] == 0
    page = render_report([tmp_path / "run"])
    assert all(text in page for text in ("Reward: noise", "Evaluation: held_out", "Step 2, group"))
    assert len(list(WEIGHTS["recorded_updates"](tmp_path / "run", updates))) == 2 * updates


@pytest.mark.parametrize("name", ["distill", "lora_quickstart"])
def test_a_recipe_for_a_cpu_trains_a_tiny_model(name, one_layer_model, tiny_model, tmp_path):
    overrides = [
        f"output_dir={tmp_path / 'run'}",
        f"model.path={one_layer_model}",
        "data.eval_split=16",
        "train.steps=8",
    ]
    overrides += [f"teacher.path={tiny_model('qwen2')}", "optimizer.lr=0.01", "eval.temperature=1"]
    megatron_grpo.train(load_config(name, overrides))
    before, after = (json.loads(line)["teacher_kl"] for line in (tmp_path / "run/eval.jsonl").read_text().splitlines())
    assert after < 0.9 * before


@pytest.mark.parametrize("name", swept_after(1, ["qwen3_8b_256k_1gpu", "qwen3_32b_nf4_1gpu", "gpt_oss_120b_1gpu"]))
def test_a_recipe_for_one_gpu_trains_a_tiny_model(name, tiny_model, questions, tmp_path):
    (tmp_path / "noise.py").write_text("def noise(completion_ids): return [ids[0] / 100 for ids in completion_ids]")
    model = (
        gpt_oss_in_mxfp4(tiny_model("gpt_oss", intermediate_size=32), tmp_path / "model")[0]
        if "oss" in name
        else tiny_model("qwen3")
    )
    overrides = [f"output_dir={tmp_path / 'run'}", f"model.path={model}"]
    overrides += [f"data.train={questions}", "data.eval_split=0", f"rewards.1.function={tmp_path}/noise.py:noise"]
    overrides += [
        "rollout={prompts_per_step: 2, group_size: 3, max_new_tokens: 6}",
        "train={steps: 2, tile_tokens: 32}",
    ]
    overrides += ["model.dtype=bfloat16"] * ("qwen" in name)  # in which a dense model's sampler has the trainer's bits
    megatron_grpo.train(load_config(name, overrides))
    for record in read_jsonl(tmp_path / "run/metrics.jsonl"):
        assert record["grad_norm"] > 0
        assert record["logprob_gap"] <= (0 if "qwen" in name else 1e-5)
    if "256k" in name:
        assert open_model(str(tmp_path / "run/model")).architecture.max_positions == 262_144


def test_an_algorithm_brings_no_task_with_it():
    own = {"output_dir": "x", "model": {"path": "a/b"}, "data": {"train": "t"}, "rewards": [{"function": "f"}]}
    config = parse_config({"extends": "algorithms/dapo", **own})
    assert config.algorithm == load_config("dapo").algorithm
    assert config.data == parse_config(own).data


def test_the_arms_of_the_ab_differ_only_in_the_reduction():
    first = load_config("ab_token_mean", ["output_dir=x", "algorithm.reduction=micro_batch_mean"])
    assert first == load_config("ab_micro_batch_mean", ["output_dir=x"])


def test_the_weights_of_short_and_long_completions():
    rows = WEIGHTS["table"]([[[1, 1], [9, 9]]], max_new_tokens=10, micro_batch=2).splitlines()
    assert "| `token_mean` | 5.0% (×1.00) | 5.0% (×1.00) | 45.0% (×1.00) | 45.0% (×1.00) |" in rows
    assert "| `micro_batch_mean` | 25.0% (×5.00) | 25.0% (×5.00) | 25.0% (×0.56) | 25.0% (×0.56) |" in rows
    documented = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    assert WEIGHTS["table"]([WEIGHTS["made_up_update"]()], 1024, 2) in documented


def test_nim_rewards_the_winner_and_meets_a_perfect_opponent_in_an_evaluation(tmp_path):
    with staged(tmp_path, load_config("self_play").agent.model_dump()) as stage:

        def rewards(*moves, is_evaluation=False):
            prompt, occasion = stage.task.data.train[0], Occasion(is_evaluation=is_evaluation)
            game = stage.agent.run(prompt, opening(stage.codec), Script(stage.codec, *moves), occasion)
            return {each.role: each.reward for each in stage.loop.run(game)}

        assert rewards("1", "2", "1") == rewards("1", "3") == {"first": 1, "second": 0}
        assert rewards("2", "2") == {"first": 0, "second": 1}
        assert rewards("1", "2", is_evaluation=True) == {"first": 1}
        assert rewards("1", is_evaluation=True) == rewards("2", is_evaluation=True) == {"first": 0}
