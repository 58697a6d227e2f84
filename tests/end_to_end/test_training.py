"""Whole runs through the embedded engine."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.config import load_config, parse_config
from megatron_grpo.errors import RunError
from megatron_grpo.records import Episode, Row, Score
from megatron_grpo.rollout.summary import pass_at_k
from tests.support import oracle
from tests.support.recorded import merged, read_jsonl, replay_config
from tests.support.runs import Run, train, write_config
from tests.support.sweep import swept_after
from tests.support.tiny import EOS, save_tiny_model, tiny_tokenizer


def test_a_run_writes_what_the_manual_says(live):
    config = live(family="llama", rollout={"max_new_tokens": 60, "group_size": 4})
    megatron_grpo.train(config)
    run = Run(config)
    assert load_config(run.folder / "config.yaml") == parse_config(config)
    assert run.column("step") == [1, 2, 3]
    assert run.checkpoints == ["step-000003"]
    assert [(r["step"], r["group"]) for r in run.rollouts] == [
        (s, g) for s in (1, 2, 3) for g in range(4) for _ in range(4)
    ]
    for record in run.rollouts:
        ids = record["completion_ids"]
        assert record["loss_mask"] == [1] * len(ids)  # the EOS counts
        assert len(record["logprobs"]) == len(ids)
        assert record["finish_reason"] == ("stop" if ids[-1] == EOS else "length")
        assert record["reward"] == sum(token > 130 for token in ids) / len(ids)
    assert {record["finish_reason"] for record in run.rollouts} == {"stop", "length"}
    assert any(max(record["completion_ids"]) >= 259 for record in run.rollouts)  # beyond the tokenizer
    # The text would tokenize to other ids, and the gap shows that the trainer saw the sampled ones.
    assert any(tiny_tokenizer().encode(r["completion"]) != r["completion_ids"] for r in run.rollouts)
    assert max(run.column("logprob_gap")) < 1e-5
    for line in run.metrics:
        records = [record for record in run.rollouts if record["step"] == line["step"]]
        assert line["loss_tokens"] == sum(len(record["completion_ids"]) for record in records)
        assert line["reward"] == pytest.approx(sum(record["reward"] for record in records) / 16)
    assert transformers.AutoTokenizer.from_pretrained(run.folder / "model").chat_template
    assert transformers.AutoModelForCausalLM.from_pretrained(run.folder / "model").dtype == torch.float32


def test_it_learns(live):
    rewards = train(live(rollout={"group_size": 8}, train={"steps": 15}, optimizer={"lr": 1e-2})).column("reward")
    assert rewards[0] < 0.6
    assert rewards[-1] > 0.85


@pytest.mark.parametrize(
    ("family", "parallel"),
    swept_after(
        1,
        [("qwen3", {"data": 3}), ("qwen2", {"tensor": 2, "pipeline": 2}), ("qwen3_moe", {"expert": 2, "pipeline": 2})],
    ),
)
def test_a_whole_run_is_the_same_at_another_layout(live, family, parallel):
    """Seeds do not depend on the rank, so the tokens are the same too."""
    sections = {"algorithm": {"updates_per_step": 2, "epochs": 2, "kl_coef": 0.1}, "rollout": {"bucket_mib": 0.02}}
    one, many = train(live("one", family, **sections)), train(live("many", family, parallel=parallel, **sections))
    assert [r["completion_ids"] for r in one.rollouts] == [r["completion_ids"] for r in many.rollouts]
    assert len({tuple(r["completion_ids"]) for r in one.rollouts}) == len(one.rollouts)
    for key in ("loss", "grad_norm", "entropy", "kl", "clip_fraction"):
        assert many.column(key) == pytest.approx(one.column(key), rel=1e-3, abs=1e-6), key
    assert max(many.column("logprob_gap")) < 1e-5
    assert oracle.worst_error(many.weights, one.weights)[0] < 1e-4
    assert sorted(many.rows_drawn[:10]) == list(range(10))  # the epoch runs on into step 3


def test_replaying_a_run_reproduces_it(live, tmp_path):
    config = live()
    run = train(config)
    replay = replay_config(config["model"]["path"], run.folder, tmp_path / "replay")
    train(merged(replay, {key: config[key] for key in ("train", "optimizer")})).assert_identical(run)


def test_bfloat16_trains_and_exports_in_bfloat16(live):
    config = live(model={"dtype": "bfloat16"}, parallel={"tensor": 2})
    run = train(config)
    assert max(run.column("logprob_gap")) < 0.05
    assert {tensor.dtype for tensor in run.weights.values()} == {torch.bfloat16}
    assert transformers.AutoModelForCausalLM.from_pretrained(run.folder / "model").dtype == torch.bfloat16
    assert oracle.worst_error(run.weights, load_file(f"{config['model']['path']}/model.safetensors"))[0] > 0.02


def test_generation_config_sets_stop_ids_and_nothing_else(live, tmp_path):
    config = live("plain", train={"steps": 1})
    folder = Path(shutil.copytree(config["model"]["path"], tmp_path / "tuned"))
    plain = train(config).rollouts
    stop = plain[0]["completion_ids"][2]
    settings = {
        "top_k": 1,
        "repetition_penalty": 3.0,
        "temperature": 0.1,
        "do_sample": True,
        "eos_token_id": [EOS, stop],
    }
    (folder / "generation_config.json").write_text(json.dumps(settings))
    tuned = train(live("run", model={"path": str(folder)}, train={"steps": 1})).rollouts
    assert (tuned[0]["finish_reason"], tuned[0]["loss_mask"]) == ("stop", [1, 1, 1])
    for before, after in zip(plain, tuned, strict=True):
        assert after["completion_ids"] == before["completion_ids"][: len(after["completion_ids"])]


def test_lag_trains_on_rollouts_one_step_old(live):
    steps = {"steps": 4}
    fresh, lagged = (
        train(live("fresh", train=steps)),
        train(live("lagged", train=steps, rollout={"lag": 1}, parallel={"data": 2})),
    )
    assert lagged.column("staleness") == [0, 1, 1, 1]
    assert fresh.column("staleness") == [0] * 4
    assert lagged.rows_drawn == fresh.rows_drawn
    assert lagged.column("logprob_gap")[0] < 1e-5 < 1e-2 < min(lagged.column("logprob_gap")[1:])
    uncorrected = train(live("off", train=steps, rollout={"lag": 1}, algorithm={"importance": "none"}))
    assert uncorrected.column("grad_norm")[0] == pytest.approx(lagged.column("grad_norm")[0], rel=1e-4)
    assert uncorrected.column("grad_norm")[1] != pytest.approx(lagged.column("grad_norm")[1], rel=1e-3)


@pytest.mark.parametrize("lag", swept_after(1, [0, 1]))
def test_dynamic_sampling_replaces_flat_groups_at_any_layout(live, lag):
    sections = {
        "data": {"shuffle": False},
        "rewards": [{"function": "tests.support.custom:varied_unless_flat"}],
        "rollout": {"max_refills": 4, "lag": lag},
    }
    one, two = train(live("one", **sections)), train(live("two", parallel={"data": 2}, **sections))
    assert one.rows_drawn == two.rows_drawn == [1, 2, 4, 5, 7, 8] * 2
    assert one.column("discarded_groups") == [2, 3, 2]
    assert one.column("zero_advantage_groups") == [0, 0, 0]


def test_refills_are_bounded(live):
    rewards = [{"function": "addition_sentence"}]
    run = train(
        live(data={"train": "generated:addition"}, rewards=rewards, rollout={"max_refills": 2}, train={"steps": 1})
    )
    assert (run.column("discarded_groups"), run.column("zero_advantage_groups"), len(run.rollouts)) == ([8], [1], 12)


def test_failures_in_discarded_groups_are_counted_and_logged(live, caplog):
    rewards = [{"function": "tests.support.custom:raises_if_flat"}]
    config = live(data={"shuffle": False}, rewards=rewards, rollout={"max_refills": 4}, train={"steps": 1})
    megatron_grpo.train(config)
    assert (Run(config).column("reward_failures"), Run(config).column("unscored")) == ([6], [6])
    assert "step 1: reward raises_if_flat failed: ValueError: no grader today" in caplog.text


def test_overlong_penalty_and_truncation_mask(live, tmp_path):
    model = save_tiny_model(tmp_path / "model", eos_token_id=list(range(2, 30)))
    algorithm = {"overlong_buffer": 4, "overlong_penalty": 0.5, "mask_truncated": True}
    run = train(live(model={"path": str(model)}, algorithm=algorithm))
    assert {len(record["completion_ids"]) for record in run.rollouts} > {2, 6, 8}
    for record in run.rollouts:
        length = len(record["completion_ids"])
        assert record["reward"] == pytest.approx(record["rewards"]["high_tokens"] - 0.5 * max(0, length - 4) / 4)
        assert record["loss_mask"] == [record["finish_reason"] == "stop"] * length


def test_a_step_where_every_reward_fails_stops_the_run(live):
    with pytest.raises(RunError, match=r"failed on all 12 samples.*no grader today"):
        megatron_grpo.train(live(rewards=[{"function": "tests.support.custom:always_raises"}]))


def test_a_run_that_gets_no_scores_stops(live):
    rewards = [
        {"function": "tests.support.custom:always_none"},
        {"function": "tests.support.custom:always_raises", "weight": 0},
    ]
    with pytest.raises(RunError, match=r"step 3: no sample has had a reward for 3 steps.*: always_none returned None"):
        megatron_grpo.train(live(rewards=rewards, train={"steps": 9}))


@pytest.mark.parametrize("weight", [0, 1])
def test_with_several_rewards_only_a_named_one_is_accuracy(live, capsys, weight):
    rewards = [
        {"function": "tests.support.custom:always_one", "name": "format"},
        {"function": "addition_sentence", "weight": weight},
    ]
    config = write_config(live(data={"train": "generated:addition", "eval_split": 2}, rewards=rewards))
    assert main(["eval", config]) == 0
    unnamed = capsys.readouterr()
    assert json.loads(unnamed.out)["pass_on"] is None
    assert "held_out: reward/format 1.000, reward/addition_sentence 0.000, mean reward 1.000" in unnamed.err
    assert main(["eval", config, "eval.pass_on=addition_sentence"]) == 0
    assert "held_out: accuracy 0/2" in capsys.readouterr().err


@pytest.mark.parametrize("lag", swept_after(1, [0, 1]))
def test_evaluation_leaves_training_as_it_is(live, prompts, lag, capsys):
    evaluation = {"every": 2, "samples": 4, "temperature": 1.0, "top_p": 0.9, "pass_reward": 0.6}
    config = live(data={"eval": {"a": prompts, "b": prompts}}, eval=evaluation, rollout={"lag": lag})
    run = train(config)
    run.assert_identical(train(live("plain", rollout={"lag": lag})))
    results = read_jsonl(run.folder / "eval.jsonl")
    assert [(result["step"], result["set"]) for result in results] == [(s, name) for s in (0, 2, 3) for name in "ab"]
    assert 0 < results[0]["pass@1"] < results[0]["pass@2"] < results[0]["pass@4"]
    assert re.search(r"before training, a: accuracy \d+/40", run.output)

    assert main(["eval", write_config(config), f"model.path={run.folder / 'model'}"]) == 0
    again = [json.loads(line) | {"step": 3} for line in capsys.readouterr().out.splitlines()]
    assert again == results[-2:]


def test_pass_at_k_is_the_unbiased_estimate():
    rows = (Row(np.ones(1, np.int32), np.ones(1, np.int32), np.ones(1, bool)),)
    groups = [[Episode(rows, Score(reward)).header() for reward in rewards] for rewards in ([1, 0, None], [0] * 3)]
    assert pass_at_k(groups, 1.0) == pytest.approx({"pass@1": 1 / 6, "pass@2": 1 / 3, "pass@3": 1 / 2})
