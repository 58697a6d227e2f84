"""What a run keeps for its reader: evaluations' completions, the best checkpoint, exports, samples and traces."""

import gzip
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file

import megatron_grpo
from megatron_grpo.checkpoint.best import Best
from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError
from tests.support import oracle
from tests.support.ranks import Job
from tests.support.recorded import merged, read_jsonl, write_jsonl
from tests.support.runs import Run, start, stored_tensors, train, wait_for, write_config

SAMPLED = {"every": 1, "samples": 2, "temperature": 1.0}


@pytest.fixture
def held_out(tmp_path):
    return write_jsonl(tmp_path / "test.jsonl", [{"prompt": f"held {row}", "answer": [row]} for row in range(3)])


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def tokens(path):
    return [line["completion_ids"] for line in read_jsonl(path)]


def best_of(run):
    return json.loads((run.folder / "checkpoints" / "best.json").read_text())


def test_a_watched_run_trains_the_same_and_what_it_keeps_is_that_steps(live, held_out, prompts, tmp_path, capsys):
    plain = live("plain", parallel={"data": 2}, train={"steps": 2}, logging={"sample_every": None})
    watching = {
        "output_dir": str(tmp_path / "run"),
        "data": {"eval": {"../a b": held_out}},
        "eval": SAMPLED,
        "checkpoint": {"export_every": 1, "best": "eval/../a b/reward"},
        "logging": {"sample_every": 2, "profile_steps": [2]},
    }
    run, unwatched = train(config := merged(plain, watching)), train(plain)
    run.assert_identical(unwatched)

    (folder,) = (run.folder / "evaluations").iterdir()
    assert files_under(folder) == [f"step-00000{step}.jsonl" for step in (0, 1, 2)]
    results = read_jsonl(run.folder / "eval.jsonl")
    for result in results:
        lines = read_jsonl(folder / f"step-00000{result['step']}.jsonl")
        assert [(line["prompt"], line["origin"], line["answer"]) for line in lines] == [
            (f"held {row}", f"{held_out}:{row + 1}", [row]) for row in range(3) for _ in "ab"
        ]
        assert sum(line["reward"] for line in lines) / 6 == pytest.approx(result["reward"])
    assert all(line["origin"] == f"{prompts}:{int(line['prompt'].split()[-1]) + 1}" for line in run.rollouts)

    shown = run.rollouts[12]
    assert f"a sample of step 2, from {shown['origin']}: reward {shown['reward']:.3g}" in run.output
    assert f"  > {shown['prompt']}\n  | " in run.output
    assert (run.output.count("a sample of"), unwatched.output.count("a sample of")) == (1, 0)

    assert files_under(run.folder / "profiles") == [f"step-000002-rank-{rank}.json.gz" for rank in (0, 1)]
    for path in (run.folder / "profiles").iterdir():
        names = [event.get("name") for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]]
        assert {"phase/sync", "phase/generate", "aten::mm"} <= set(names)
        assert names.count("phase/train") == 1

    assert files_under(run.folder / "exports/step-000002") == files_under(run.folder / "model")
    assert oracle.worst_error(stored_tensors(run.folder / "exports/step-000002"), run.weights)[0] == 0
    best = max(results[1:], key=lambda result: result["reward"])
    assert main(["export", str(run.folder), str(tmp_path / "best"), "--best"]) == 0
    exported = stored_tensors(run.folder / "exports" / best_of(run)["checkpoint"])
    assert oracle.worst_error(stored_tensors(tmp_path / "best"), exported)[0] == 0
    assert (best_of(run)["step"], best_of(run)["value"]) == (best["step"], best["reward"])

    # In one process, where the run had two.
    assert main(["eval", write_config(config), "--checkpoint", "best"]) == 0
    assert json.loads(capsys.readouterr().out) == best
    name = f"step-00000{best['step']}.jsonl"
    assert tokens(run.folder / "eval/1/evaluations" / folder.name / name) == tokens(folder / name)
    assert tokens(folder / name) != tokens(folder / "step-000000.jsonl")
    assert main(["report", str(run.folder / "eval/1")]) == 0
    assert f"{held_out}:1" in (run.folder / "eval/1/report.html").read_text()


def test_with_lora_exports_are_adapters_and_a_checkpoint_is_evaluated(live, held_out, tmp_path, capsys, caplog):
    sections = {"lora": {"rank": 2}, "optimizer": {"lr": 0.05}, "train": {"steps": 1}, "logging": {"eval_groups": 2}}
    config = live(data={"eval": held_out}, eval=SAMPLED, checkpoint={"export_every": 1}, **sections)
    run, path = train(config), write_config(config)
    export, weights = run.folder / "exports/step-000001", "adapter_model.safetensors"
    assert {"adapter_config.json", weights, "tokenizer.json"} < set(files_under(export))
    assert files_under(export) == files_under(run.folder / "adapter")
    assert oracle.worst_error(load_file(export / weights), load_file(run.folder / "adapter" / weights))[0] == 0

    (run.folder / "eval/1").mkdir(parents=True)  # an earlier evaluation's
    outcome = Job(2, main, ["eval", path, "--checkpoint", "latest"]).wait()
    assert outcome.results == [0, 0], outcome.output
    assert json.dumps(read_jsonl(run.folder / "eval.jsonl")[-1]) in outcome.output
    before, after = (tokens(run.folder / f"evaluations/eval/step-00000{step}.jsonl") for step in (0, 1))
    assert tokens(run.folder / "eval/2/evaluations/eval/step-000001.jsonl") == after != before
    assert len(after) == 2 * 2

    (tmp_path / "read-only").touch()  # root may write to any folder, but not into a file
    assert main(["eval", path, "--checkpoint", str(run.folder), f"output_dir={tmp_path / 'read-only'}"]) == 0
    assert "the completions are not saved" in caplog.text
    assert json.loads(capsys.readouterr().out) == read_jsonl(run.folder / "eval.jsonl")[-1]

    for arguments, message in [
        (["--checkpoint", "best"], "has no best checkpoint"),
        (["--checkpoint", str(export)], "is not a checkpoint"),
        (["--checkpoint", str(run.folder), f"model.path={run.folder / 'model'}"], "differs in weights"),
    ]:
        assert main(["eval", path, *arguments]) == 2
        assert message in capsys.readouterr().err


def test_a_checkpoint_is_scored_on_the_runs_rows_and_a_reward_judges_only_its_sources(live, prompts, held_out):
    data = {"train": None, "mixture": {"a": {"path": prompts}, "b": {"path": held_out}}, "eval_split": 2}
    rewards = [{"function": "tests.support.custom:always_one", "name": name, "sources": [name]} for name in "ab"]
    config = live(data=data, rewards=rewards, eval={"pass_on": "a"}, train={"steps": 1})
    run = train(config | {"seed": 5})
    result = read_jsonl(run.folder / "eval.jsonl")[-1]
    assert (result["prompts"], result["judged_prompts"], result["pass@1"]) == (4, 2, 1)
    assert "accuracy 2/2" in run.output
    assert main(["eval", write_config(config), "--checkpoint", "latest"]) == 0
    theirs, ours = (
        read_jsonl(run.folder / place / "evaluations/held_out/step-000001.jsonl") for place in ("", "eval/1")
    )
    assert [line["origin"] for line in ours] == [line["origin"] for line in theirs]


def scripted(values, **settings):
    return {
        "function": "tests.support.scripted_rewards:by_step_and_row",
        "name": "f",
        "kwargs": {"values": values},
        **settings,
    }


def test_an_evaluation_that_lost_episodes_says_so_and_does_not_win_by_it(live, held_out, capsys):
    rewards = [scripted([[0, 0, 0], [1, 1, 0], [1, "down", None], [0, 0, 0]])]
    saves = {"keep": 1, "best": "eval/eval/reward"}
    run = megatron_grpo.train(live(data={"eval": held_out}, rewards=rewards, eval={"every": 1}, checkpoint=saves))
    assert [run.evaluations[2][key] for key in ("reward", "reward/f", "pass@1")] == pytest.approx([1 / 3] * 3)
    assert sorted(os.listdir(run.folder / "checkpoints")) == ["best.json", "step-000001", "step-000003"]
    assert "mean reward 0.333, 2 unscored" in capsys.readouterr().err
    assert main(["report", str(run.folder)]) == 0
    assert "no score in 1 of 4 evaluations, most in step 2: 2" in (run.folder / "report.html").read_text()


def test_the_lowest_cost_is_best_and_is_kept_when_the_set_changes_under_its_name(live, held_out, tmp_path):
    rewards = [scripted([[cost] * 3 for cost in (5, 1, 2, 3, 4)], weight=-1)]
    saves = {"keep": 1, "best": "eval/eval/reward/f"}
    config = live(data={"eval": held_out}, rewards=rewards, eval={"every": 1}, checkpoint=saves, train={"steps": 2})
    megatron_grpo.train(config)
    assert (best_of(run := Run(config))["step"], best_of(run)["mode"]) == (1, "min")
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "also held 0"}])
    megatron_grpo.train(merged(config, {"data": {"eval": other}, "train": {"steps": 4}}))
    assert run.checkpoints == ["best-step-000001.json", "best.json", "step-000001", "step-000003", "step-000004"]


def test_a_best_metric_that_the_reward_does_not_log_is_refused_before_step_1(live, held_out):
    config = live(data={"eval": held_out}, checkpoint={"best": "eval/eval/logged/high_tokens/acc"})
    with pytest.raises(InputError, match=r"the evaluations give .* must log it from the first evaluation on"):
        megatron_grpo.train(config)
    assert Run(config).steps_logged == 0


def test_a_stop_does_not_wait_for_an_evaluation_and_the_resume_makes_it(live, held_out, tmp_path):
    hanging = {"function": "tests.support.scripted_rewards:hangs_in_evaluation", "kwargs": {"folder": str(tmp_path)}}
    sections = {"data": {"eval": held_out}, "eval": {"every": 1}, "scoring": {"timeout": 1000}, "train": {"steps": 2}}
    run = Run(config := live(rewards=[{"function": "tests.support.custom:high_tokens"}, hanging], **sections))

    def stop_in_evaluation(step, stop):
        (tmp_path / str(step)).touch()
        wait_for((tmp_path / "hanging").exists)
        for name in ("hanging", str(step)):
            (tmp_path / name).unlink()
        stop()

    job = start(merged(config, {"parallel": {"pipeline": 2}}))
    stop_in_evaluation(1, lambda: os.kill(job.processes[1].pid, signal.SIGTERM))  # a rank with no engine
    assert job.wait().codes == [0, 0]
    assert (run.status, run.checkpoints) == ({"state": "stopped", "step": 1, "reason": "SIGTERM"}, ["step-000001"])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(stop_in_evaluation, 2, (run.folder / "STOP").touch)
        stopped = megatron_grpo.train(config)
    assert (stopped.finished, stopped.step, [result["step"] for result in stopped.evaluations]) == (False, 2, [0, 1])
    finished = megatron_grpo.train(config)
    assert (finished.finished, [result["step"] for result in finished.evaluations]) == (True, [0, 1, 2])


def _die_before_marking_step_5():
    write = Best.write
    Best.write = lambda best, to: os.kill(os.getpid(), signal.SIGKILL) if best.step == 5 else write(best, to)


def test_the_best_checkpoint_outlives_ties_pruning_a_kill_and_going_back(live, held_out, tmp_path):
    script = {"metrics_file": str(tmp_path / "run/metrics.jsonl"), "values": [0, 3, 2, 2, None, 1, 0.5, 0]}
    rewards = [
        {"function": "tests.support.custom:high_tokens"},
        {"function": "tests.support.scripted_rewards:by_step", "weight": 0, "kwargs": script},
    ]
    saves = {"every": 2, "keep": 1, "best": "eval/eval/reward/by_step", "best_mode": "min", "export_every": 3}
    config = live(data={"eval": held_out}, rewards=rewards, eval={"every": 1}, checkpoint=saves, train={"steps": 6})
    run = train(merged(config, {"train": {"steps": 4}}))
    assert (run.checkpoints, best_of(run)["value"]) == (["best.json", "step-000002", "step-000004"], 2)
    assert "this evaluation has no eval/eval/reward/by_step" in run.output
    assert f"the best checkpoint is {run.folder}/checkpoints/step-000002" in run.output

    # Step 5 is saved only for being the best. The resume finds that out from the log.
    assert start(config, _die_before_marking_step_5).wait().codes == [-signal.SIGKILL]
    assert (run.checkpoints, best_of(run)["step"]) == (["best.json", "step-000002", "step-000005"], 2)
    train(merged(config, {"train": {"steps": 5}}))
    assert best_of(run)["step"] == 5

    train(merged(config, {"checkpoint": {"keep": 2}, "logging": {"profile_steps": [6]}}))
    assert (run.checkpoints, best_of(run)["step"]) == (["best.json", "step-000005", "step-000006"], 6)

    shutil.rmtree(run.folder / "checkpoints/step-000006")
    assert main(["export", str(run.folder), str(tmp_path / "gone"), "--best"]) == 2
    (mine := run.folder / "exports/step-000007").mkdir()
    train(merged(config, {"checkpoint": {"best_mode": "max"}, "train": {"steps": 7}}))
    assert (run.checkpoints, best_of(run)["step"]) == (["best.json", "step-000005", "step-000007"], 5)
    aside = run.folder / "superseded" / max(os.listdir(run.folder / "superseded"))
    for name in ("evaluations/eval/step-000006.jsonl", "exports/step-000006/model.safetensors"):
        assert (aside / name).read_bytes() == (run.folder / name).read_bytes()
    assert files_under(aside / "profiles") == ["step-000006-rank-0.json.gz"]
    with pytest.raises(InputError, match=r"model\.path: .* is one of the files that the run"):
        megatron_grpo.train(merged(config, {"model": {"path": str(run.folder / "exports/step-000003")}}))
    assert sorted(os.listdir(mine.parent)) == ["step-000003", "step-000006", mine.name]


@pytest.mark.parametrize(
    ("sections", "file", "message"),
    [
        ({"checkpoint": {"best": "eval/eval/pass@8"}}, "notes", "give eval/eval/pass@1, eval/eval/reward, .*did you"),
        ({"checkpoint": {"best": "eval/eval/reward/hi"}}, "notes", "eval/eval/reward/high_tokens"),
        (
            {"checkpoint": {"best": "eval/eval/pass@1"}, "rewards": [{"function": "exact_match"}] * 2},
            "notes",
            "pass_on",
        ),
        ({"checkpoint": {"best": "eval/eval/source/a/reward"}}, "notes", "but the evaluations give"),
        ({"checkpoint": {"best": "eval/eval/completion_length"}}, "notes", "set checkpoint.best_mode"),
        ({"checkpoint": {"best": "reward"}, "data": {"eval": None}}, "notes", "needs an evaluation set"),
        ({"checkpoint": {"best": "eval/eval/reward", "every": None}}, "notes", "best needs checkpoints"),
        ({"checkpoint": {"best": "eval/eval/reward"}}, "checkpoints/best.json", "best.json is not a run's"),
        ({"checkpoint": {"export_every": 2}}, "exports/step-000002/notes", "export_every would write there"),
        ({}, "evaluations/mine/step-000000.jsonl", "is not a run's folder"),
    ],
)
def test_a_wrong_metric_or_a_users_file_in_the_way_is_refused_before_training(live, held_out, sections, file, message):
    config = merged(live(data={"eval": held_out}), sections)
    path = Run(config).folder / file
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(InputError, match=message):
        megatron_grpo.train(config)
    assert set(files_under(Run(config).folder)) - {".lock"} == {file}
    assert path.read_text() == "mine"


def test_each_set_has_its_own_prompts_and_sampling_in_a_run_and_in_evaluate(live, prompts, tmp_path):
    problems = [{"problem": f"problem {number}"} for number in range(3)]
    sets = {
        "hard": {"path": problems, "prompt_key": "problem", "samples": 4, "max_new_tokens": 11},
        "greedy": {"path": prompts, "temperature": 0},
        "usual": prompts,
    }
    config = live(data={"eval": sets}, eval={"samples": 2, "temperature": 0.8, "max_new_tokens": 3}, train={"steps": 1})
    run = megatron_grpo.train(config)
    sizes = [(r["set"], r["prompts"], r["samples"], r["completion_length_max"]) for r in run.evaluations[3:]]
    assert sizes == [("hard", 3, 4, 11), ("greedy", 10, 1, 3), ("usual", 10, 2, 3)]
    model = oracle.load(config["model"]["path"])
    for name, temperature in (("hard", 0.8), ("greedy", 1.0)):
        line = read_jsonl(run.folder / "evaluations" / name / "step-000000.jsonl")[0]
        assert line["logprobs"] == pytest.approx(oracle.forward(model, line, temperature)[0].tolist(), abs=1e-4)
    assert megatron_grpo.evaluate(config) == run.evaluations[:3]
    assert megatron_grpo.evaluate(config, checkpoint="latest") == run.evaluations[3:]


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"samples": 4}, "data.eval.aime: samples needs a temperature above 0"),
        ({"samples": 0}, r"^[^\n]*data.eval.aime.samples: should be greater than or equal to 1, not 0$"),
        ({"sample": 4}, "unknown key data.eval.aime.sample; did you mean .*samples"),
    ],
)
def test_a_mistake_in_a_sets_own_settings_is_named_once(live, prompts, own, cause):
    with pytest.raises(InputError, match=cause):
        parse_config(live(data={"eval": {"aime": {"path": prompts, **own}}}))


def test_a_sets_settings_without_its_name_are_not_taken_for_sets(live, prompts):
    with pytest.raises(InputError, match="a set with settings of its own needs a name"):
        parse_config(live(data={"eval": {"path": prompts, "prompt_key": "problem"}}))
