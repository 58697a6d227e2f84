"""Whole runs whose groups finish out of order: streaming, stops past their grace, and the files that they write."""

import asyncio
import os
import re
import shutil
import signal

import pytest

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.engines.base import SampleError
from megatron_grpo.engines.embedded import EmbeddedEngine
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.learner.learner import Learner
from megatron_grpo.outputs import rollout_files
from tests.support import FIXTURES, oracle
from tests.support.recorded import merged, read_jsonl, write_jsonl
from tests.support.runs import Run, start, train, wait_for
from tests.support.sweep import swept_after


def holding(row, until, lines=0):
    kwargs = {"row": row, "until": str(until), "lines": lines}
    return {"rewards": [{"function": "tests.support.custom:held_up", "kwargs": kwargs}], "data": {"shuffle": False}}


def replayed(config, run, folder):
    replay = {"engine": "replay", "replay_path": str(run.folder / "rollouts")}
    return merged(config, {"output_dir": str(folder), "rollout": replay})


def stopped_after(config, steps):
    run, job = Run(config), start(config)
    wait_for(lambda: run.steps_logged >= steps)
    (run.folder / "STOP").touch()
    outcome = job.wait()
    assert not any(outcome.codes), outcome.output
    return Run(config, outcome.output)


@pytest.mark.parametrize("parallel", swept_after(1, [{}, {"data": 2, "pipeline": 2}]), ids=["alone", "dp2-pp2"])
def test_a_slow_group_is_passed_over_until_its_last_chance_and_the_run_replays(live, tmp_path, parallel):
    rollout = {"streaming": True, "lag": 2, "prompts_per_step": 2, "max_new_tokens": 40}
    config = merged(
        live(rollout=rollout, train={"steps": 5}, parallel=parallel, checkpoint={"every": 2}, eval={"every": 2}),
        holding(row=0, until=tmp_path / "run" / "metrics.jsonl", lines=2),
    )
    run = train(merged(config, {"data": {"eval": write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "held out"}])}}))
    assert [line["step"] for line in read_jsonl(run.folder / "eval.jsonl")] == [0, 2, 4, 5]
    assert sorted(run.rows_drawn) == list(range(10))
    assert run.rows_drawn.index(0) // 2 + 1 == 3
    assert max(run.column("staleness")) == 2
    for line in run.rollouts:
        versions = line["weight_versions"] or [line["weight_version"]]
        assert line["step"] - 3 <= line["weight_version"] == min(versions) <= max(versions) < line["step"]
    assert min(run.column("time/reward")) >= 0 < sum(run.column("time/reward"))

    again = train(replayed(config, run, tmp_path / "again"))
    assert again.column("grad_norm") == run.column("grad_norm")
    assert oracle.worst_error(again.weights, run.weights)[0] == 0


@pytest.mark.parametrize("streaming", swept_after(1, [False, True]))
def test_a_stop_gives_up_a_hung_group_and_the_resume_draws_it_again(live, tmp_path, streaming):
    rollout = {"streaming": streaming, "lag": 1, "prompts_per_step": 2}
    config = merged(
        live(rollout=rollout, train={"steps": 5, "stop_grace": 0.5}, parallel={"data": 2}, scoring={"timeout": 600}),
        holding(row=3, until=tmp_path / "go"),
    )
    stopped = stopped_after(config, 1)
    assert stopped.status == {"state": "stopped", "step": stopped.steps_logged, "reason": "stop file"}
    assert stopped.checkpoints == [f"step-{stopped.steps_logged:06d}"]
    assert "(train.stop_grace); a resume draws them again, and so is not bit-equal" in stopped.output

    (tmp_path / "go").touch()
    run = train(merged(config, {"parallel": {"data": 1}}))
    assert "this resume is not bit-equal" in run.output
    assert sorted(run.rows_drawn) == list(range(10))
    assert set(run.column("unscored")) == {0}


def _preempt_the_servers_too():
    sample = EmbeddedEngine.sample

    async def sample_or_fail(engine, request):
        if "draw 9 " in request.label:
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(0.3)
            raise RunError("the server is gone")
        return await sample(engine, request)

    EmbeddedEngine.sample = sample_or_fail


def test_a_stop_saves_although_its_engine_has_failed(live):
    run = train(live(train={"stop_grace": 1}), _preempt_the_servers_too)
    assert (run.status["reason"], run.checkpoints) == ("SIGTERM", ["step-000002"])


def _preempt_during_step_2():
    learn, load_weights = Learner.learn, EmbeddedEngine.load_weights

    def learn_and_signal(learner, step, rollouts):
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return learn(learner, step, rollouts)

    def load_or_fail(engine, buckets, version):
        assert version < 2, "the server is gone"
        load_weights(engine, buckets, version)

    Learner.learn, EmbeddedEngine.load_weights = learn_and_signal, load_or_fail


def test_a_stop_leaves_its_evaluation_to_the_resume(live, tmp_path):
    held_out = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "held out"}])
    config = live(data={"eval": held_out}, eval={"every": 2}, train={"steps": 3})
    assert train(config, _preempt_during_step_2).checkpoints == ["step-000002"]
    assert [line["step"] for line in read_jsonl(train(config).folder / "eval.jsonl")] == [0, 2, 3]


def _refuse_all_after_draw_5():
    sample, learn = EmbeddedEngine.sample, Learner.learn

    async def sample_or_fail(engine, request):
        if int(re.search(r"draw (\d+)", request.label)[1]) > 5:
            raise SampleError("refused")
        return await sample(engine, request)

    def learn_and_signal(learner, step, rollouts):
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return learn(learner, step, rollouts)

    EmbeddedEngine.sample, Learner.learn = sample_or_fail, learn_and_signal


def test_a_streamed_run_resumes_with_saved_groups_that_have_no_token(live):
    config = live(rollout={"streaming": True, "lag": 2, "prompts_per_step": 2}, train={"steps": 5})
    assert train(config, _refuse_all_after_draw_5).checkpoints == ["step-000003"]
    assert sorted(train(config).rows_drawn) == list(range(10))


def test_at_lag_0_a_step_that_a_stop_gave_up_comes_out_the_same(live, tmp_path):
    sections = {"rollout": {"prompts_per_step": 2}, "train": {"stop_grace": 0.5}, "scoring": {"timeout": 600}}
    config = merged(live(**sections), holding(row=3, until=tmp_path / "go"))
    assert stopped_after(config, 1).checkpoints == ["step-000001"]
    (tmp_path / "go").touch()
    resumed = train(config)
    assert "bit-equal" not in resumed.output
    resumed.assert_identical(train(merged(config, {"output_dir": str(tmp_path / "unbroken")})))


def test_a_hung_reward_costs_only_its_own_group(live, tmp_path):
    sections = {"rollout": {"streaming": True, "lag": 1, "prompts_per_step": 3}, "scoring": {"timeout": 1}}
    run = train(merged(live(**sections), holding(row=1, until=tmp_path / "never")))
    assert sum(run.column("reward_failures")) == 3
    assert {line["prompt"] for line in run.rollouts if line["reward"] is None} == {"so row 1"}


def test_thinned_rollouts_are_marked_and_not_replayed(live, tmp_path):
    config = live(logging={"rollout_groups": 3}, parallel={"data": 2}, train={"steps": 1})
    run = train(config)
    assert [(line["group"], line["thinned"]) for line in run.rollouts] == [(g, True) for g in range(3) for _ in "abc"]
    with pytest.raises(InputError, match=r"logging\.rollout_groups left out"):
        megatron_grpo.train(merged(replayed(config, run, tmp_path / "again"), {"parallel": {"data": 1}}))
    assert train(live("none", logging={"rollout_groups": 0}, train={"steps": 1})).rollouts == []


def _fill_the_disk_for_step_2():
    encode = rollout_files.format_group

    def encode_or_fail(step, number, *rest):
        if (step, number) == (2, 1):
            raise OSError(28, "No space left on device")
        return encode(step, number, *rest)

    rollout_files.format_group = encode_or_fail


def test_no_checkpoint_is_published_beyond_the_durable_rollouts(live):
    config = live(parallel={"data": 2}, checkpoint={"every": 1})
    outcome = start(config, _fill_the_disk_for_step_2).wait()
    assert all(outcome.codes)
    assert "step-000002.jsonl: [Errno 28] No space left on device" in outcome.output
    assert Run(config).checkpoints == ["step-000001"]
    assert [path.name for path in (Run(config).folder / "rollouts").iterdir()] == ["step-000001.jsonl"]


def test_format_2_still_resumes(tmp_path, monkeypatch):
    """Stopped at DP 2 after step 2. Of the next step's three groups, each leader held one, and one was unfinished."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-2", tmp_path / "copy"))
    assert main(["export", "run", "exported"]) == 0
    megatron_grpo.train("config.yaml")
    run, expected = Run({"output_dir": "run"}), Run({"output_dir": "expected"})
    assert [line["weight_version"] for line in run.rollouts if line["step"] == 3] == [2] * 3 + [1] * 6
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-5)
    assert oracle.worst_error(run.weights, expected.weights)[0] < 1e-6
