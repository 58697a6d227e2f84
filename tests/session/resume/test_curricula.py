"""Runs that are sized in passes, draw from a mixture, or go on with other data."""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import megatron_grpo
from megatron_grpo.checkpoint.best import Best
from megatron_grpo.cli.main import main
from megatron_grpo.config import load_config
from megatron_grpo.errors import InputError
from megatron_grpo.session.inputs import sized_by_epochs
from megatron_grpo.session.resume.identity import require_last_stage_finished
from tests.support.recorded import merged, read_jsonl, write_jsonl
from tests.support.runs import Run, train, write_config

SHORT = {"prompts_per_step": 4, "group_size": 2, "max_new_tokens": 3}


@pytest.fixture
def harder(tmp_path):
    return write_jsonl(tmp_path / "harder.jsonl", [{"prompt": f"row {row}"} for row in range(100, 107)])


@pytest.mark.parametrize(("epochs", "prompts", "steps"), [(1, 80, 10), (1, 81, 11), (1.1, 800, 110), (1e-6, 5, 1)])
def test_epochs_round_up_to_a_whole_step(epochs, prompts, steps):
    config = load_config("quickstart", ["train.steps=null", f"train.epochs={epochs}", "rollout.prompts_per_step=8"])
    assert sized_by_epochs(config, prompts, 0).train.steps == steps


def test_steps_and_epochs_that_disagree_are_refused():
    with pytest.raises(InputError, match=r"comes to 20 steps, but train\.steps is 7; set train\.steps=null"):
        sized_by_epochs(
            load_config("quickstart", ["train.steps=7", "train.epochs=2", "rollout.prompts_per_step=8"]), 80, 0
        )
    with pytest.raises(InputError, match=r"steps.*needs a value"):
        load_config("quickstart", ["train.steps=null"])


def test_a_run_in_epochs_decays_as_one_in_steps_and_its_config_replays(live, tmp_path, capsys):
    settings = {"rollout": SHORT, "optimizer": {"schedule": "linear"}}
    config = live(train={"steps": None, "epochs": 1.1}, **settings)
    assert main(["check", write_config(config)]) == 0
    assert "In 3 steps" in capsys.readouterr().out
    run = megatron_grpo.train(config)
    with pytest.raises(InputError, match="counted this run's steps at 4 prompts each"):
        megatron_grpo.train(merged(config, {"train": {"epochs": 3}, "rollout": {"prompts_per_step": 6}}))
    megatron_grpo.train(in_steps := live("steps", **settings))
    Run(config).assert_identical(Run(in_steps))
    replay = {"engine": "replay", "replay_path": run.folder / "rollouts"}
    again = megatron_grpo.train(
        {"extends": run.folder / "config.yaml", "output_dir": tmp_path / "b", "rollout": replay}
    )
    assert [line["loss"] for line in again.metrics] == [line["loss"] for line in run.metrics]


def test_a_new_stage_draws_its_data_from_the_start_and_resumes_within_it(live, harder):
    def curriculum(name, stop_at):
        first = live(name, rollout=SHORT | {"lag": 1}, data={"shuffle": False}, train={"steps": 9})
        megatron_grpo.train(first, callbacks=[lambda metrics: metrics["step"] == 2])  # with a step drawn ahead
        second = merged(first, {"data": {"train": harder, "stage": 2}, "train": {"steps": None, "epochs": 1.5}})
        with pytest.raises(InputError, match=r"stage 1 of the run .* is not finished: it has saved 2 step"):
            megatron_grpo.train(second)
        second["data"]["cut_stage_short"] = True
        run = megatron_grpo.train(second, callbacks=[lambda metrics: metrics["step"] == stop_at])
        assert run.step == (stop_at or 5)
        return second

    whole, stopped = curriculum("whole", None), curriculum("stopped", 3)
    assert Run(whole).rows_drawn == [*range(8), *range(100, 107), *range(100, 105)]
    other = merged(stopped, {"data": {"train": "generated:addition"}})
    with pytest.raises(InputError, match=r"the training prompts .* set data\.stage=3"):
        megatron_grpo.train(other)
    with pytest.raises(InputError, match=r"it is at data\.stage 2, not 1"):
        megatron_grpo.train(merged(stopped, {"data": {"stage": 1}}))
    assert megatron_grpo.train(merged(stopped, {"data": {"cut_stage_short": False}})).step == 5
    Run(stopped).assert_identical(Run(whole))
    assert megatron_grpo.train(merged(whole, {"data": {"stage": 3}, "train": {"epochs": 0.5}})).step == 6


def test_a_new_stage_that_holds_out_other_rows_has_its_own_best_and_epochs(live, harder):
    def reward(prompts, trainer_state, log_metric):
        log_metric("epoch", trainer_state.epoch)
        log_metric("epochs", trainer_state.num_train_epochs)
        return [float("row 10" not in prompt) for prompt in prompts]

    watched = {"data": {"eval_split": 2}, "eval": {"every": 1}, "checkpoint": {"best": "eval/held_out/reward"}}
    first = live(rollout=SHORT, **watched) | {"rewards": [reward]}
    megatron_grpo.train(first, callbacks=[lambda metrics: metrics["step"] == 2])
    second = {"data": {"train": harder, "stage": 2, "cut_stage_short": True}, "train": {"steps": None, "epochs": 1}}
    run = megatron_grpo.train(merged(first, second))
    logged = [(line["logged/reward/epoch"], line["logged/reward/epochs"]) for line in run.metrics]
    assert logged == [(0, 2), (0.5, 2), (0, 1), (pytest.approx(0.8), 1)]
    assert Best.read(run.folder / "checkpoints").step == 3


@pytest.mark.parametrize(
    ("saved", "status", "launched", "stage", "unfinished"),
    [
        ((1, 20), ("finished", 20), 1, 2, None),
        ((1, 20), None, None, 2, None),  # a copied checkpoint
        ((1, 20), ("running", 20), 2, 2, None),  # stage 2 was killed before it saved
        ((1, 20), ("running", 20), 2, 3, 2),
        ((1, 20), ("finished", 20), 1, 3, 2),  # stage 2 was refused
        ((1, 10), ("finished", 20), 1, 2, 1),  # the last checkpoint is gone
        ((1, 10), None, None, 2, 1),
        (None, ("running", 0), 1, 2, 1),
        (None, None, None, 2, 1),
    ],
)
def test_a_stage_begins_only_after_the_one_before_has_finished(saved, status, launched, stage, unfinished):
    newest = saved and SimpleNamespace(identity={"stage": saved[0]}, step=saved[1], config={"train": {"steps": 20}})
    status = dict(zip(("state", "step"), status or (), strict=False))
    settings = {"data": {"stage": launched}} if launched else {}
    with pytest.raises(InputError, match=f"stage {unfinished} of the run") if unfinished else nullcontext():
        require_last_stage_finished(load_config("quickstart", [f"data.stage={stage}"]), newest, status, settings)


def test_no_stage_holds_out_what_another_trains_on_and_each_keeps_its_best(live, prompts, harder):
    saves = {"best": "eval/held_out/reward", "keep": 1}
    first = live(rollout=SHORT, data={"eval_split": 3}, eval={"every": 1}, checkpoint=saves, train={"steps": 2})
    first["rewards"] = [{"function": "tests.support.custom:always_one"}]
    megatron_grpo.train(first)
    data = {"train": [harder, prompts], "stage": 2, "eval_split": 6, "prompt_template": "Now {prompt}"}
    second = merged(first, {"data": data, "train": {"steps": 5}})
    megatron_grpo.train(second, callbacks=[lambda metrics: metrics["step"] == 3])
    assert megatron_grpo.train(second).finished
    assert main(["eval", write_config(second), "--checkpoint", "best"]) == 0
    assert main(["eval", write_config(first), "--checkpoint", "latest", "data.eval_split=9"]) == 0

    def held_out(step, place=""):
        lines = read_jsonl(Run(first).folder / place / f"evaluations/held_out/step-00000{step}.jsonl")
        return {int(line["prompt"].split()[-1]) for line in lines}

    assert held_out(3) == held_out(5) == held_out(3, "eval/1")
    assert (len(held_out(2)), len(held_out(5))) == (3, 6)
    assert (held_out(2) | held_out(5) | held_out(5, "eval/2")).isdisjoint(Run(first).rows_drawn)
    kept = ["best-step-000001.json", "best.json", "step-000001", "step-000003", "step-000005"]
    assert Run(first).checkpoints == kept


def test_a_checkpoint_is_evaluated_on_its_own_split_after_a_later_stage_has_trained_on_those_rows(live):
    first = live(rollout=SHORT, data={"eval_split": 3}, train={"steps": 1})
    folder = megatron_grpo.train(first).folder
    megatron_grpo.train(merged(first, {"data": {"stage": 2, "eval_split": 0}, "train": {"steps": 4}}))
    assert main(["eval", write_config(first), "--checkpoint", str(folder / "checkpoints/step-000001")]) == 0
    then, now = (read_jsonl(place / "evaluations/held_out/step-000001.jsonl") for place in (folder, folder / "eval/1"))
    assert [line["prompt"] for line in now] == [line["prompt"] for line in then]


def test_a_mixture_draws_the_same_at_any_layout(live, prompts, harder, capsys):
    data = {"train": None, "mixture": {"easy": {"path": prompts}, "hard": {"path": harder, "weight": 3}}}
    config = live(data=data, rollout=SHORT, train={"steps": 2})
    assert main(["check", write_config(config)]) == 0
    assert "hard gets 75.0% of the draws: 0.86 passes over its 7 prompts" in capsys.readouterr().out
    megatron_grpo.train(config)
    assert Counter(row >= 100 for row in Run(config).rows_drawn) == {True: 6, False: 2}
    split = train(live("split", data=data, rollout=SHORT, train={"steps": 2}, parallel={"data": 2}))
    assert split.rows_drawn == Run(config).rows_drawn
