"""`measured_runs.json` has the logs of real runs: the quick starts, and `quickstart` with one thing changed."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from megatron_grpo.report.causes import causes
from megatron_grpo.report.findings import findings
from megatron_grpo.report.runs import ReportedRun

MEASURED = json.loads(Path(__file__).with_name("measured_runs.json").read_text())
HACKED, HIGH, LOW = "The reward may be hacked", "The learning rate is too high", "The learning rate is too low"
STRONG_KL = "The KL penalty is too strong"
SPOILED = {
    "a reward for letters": HACKED,
    "lr 0.1": HIGH,
    "lr 3e-4": HIGH,
    "LoRA at 1e-6": LOW,
    "kl_coef 10": STRONG_KL,
}


def run_of(metrics, settings=(), evaluations=()):
    rows = zip(*metrics.values(), strict=True)
    steps = [{"step": step, **dict(zip(metrics, row, strict=True))} for step, row in enumerate(rows, 1)]
    return ReportedRun("run", dict(settings), steps, {"held_out": list(evaluations)} if evaluations else {}, {}, {})


def named(run):
    return [text.partition(":")[0] for text in causes(run)]


@pytest.mark.parametrize("name", [name for name in MEASURED if name not in SPOILED])
def test_a_run_that_learns_gets_no_finding(name):
    assert list(findings(run_of(**MEASURED[name]))) == []


@pytest.mark.parametrize("name", SPOILED)
def test_a_spoiled_run_is_told_its_cause_first_and_no_other(name):
    run = run_of(**MEASURED[name])
    assert named(run) == [SPOILED[name]]
    assert next(findings(run)).startswith(SPOILED[name])
    assert named(replace(run, metrics=[step | {"update_size": None} for step in run.metrics])) == [SPOILED[name]]
    if SPOILED[name] != HACKED:
        assert named(replace(run, evaluations={})) == [SPOILED[name]]


def test_without_pass_on_a_falling_part_of_the_reward_shows_the_hack():
    run = MEASURED["a reward for letters"]
    evaluations = [each | {"pass_on": None, "pass@1": float(each["reward"] > 1)} for each in run["evaluations"]]
    (finding,) = causes(run_of(**run | {"evaluations": evaluations}))
    assert "reward/addition_sentence (held_out) fell from 19% at step 0 to 0% at step 8" in finding


def test_a_falling_penalty_is_no_hack():
    evaluations = [{"step": n, "prompts": 500, "reward": n / 2, "reward/long_2": 0.5 - n / 2} for n in (0, 1)]
    settings = {"rewards.0.function": "a.py:long", "rewards.1.function": "b.py:long", "rewards.1.name": "null"}
    runs = [run_of({"reward": [0]}, settings | {"rewards.1.weight": weight}, evaluations) for weight in ("-1.0", "0.0")]
    assert list(map(named, runs)) == [[], [HACKED]]


@pytest.mark.parametrize(("size", "cause"), [(1e-9, LOW), (2e-4, HIGH)])
def test_a_held_out_loss_that_fell_by_a_few_percent_shows_learning(size, cause):
    metrics = {"loss": [1.5, 1.2, 1.7, 1.4, 1.5], "grad_norm": [1] * 5, "update_size": [size] * 5}
    runs = [run_of(metrics, (), [{"step": 0, "loss": 1.5}, {"step": 5, "loss": last}]) for last in (1.42, 1.499)]
    assert list(map(named, runs)) == [[], [cause]]


def long_run(gain, size, accuracies=(), settings=(), **constants):
    noise = random.Random(0)
    rewards = [0.4 + gain * step / 300 + noise.gauss(0, 0.05) for step in range(300)]
    metrics = {key: [value] * 300 for key, value in ({"grad_norm": 1, "update_size": size} | constants).items()}
    evaluations = [{"step": 100 * n, "prompts": 500, "pass@1": share} for n, share in enumerate(accuracies)]
    return run_of(metrics | {"reward": rewards}, settings, evaluations)


LORA = {"lora.rank": "16"}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (long_run(0.4, 3e-7, [0.4, 0.6, 0.55, 0.45]), [HACKED]),
        (long_run(0.4, 3e-7, [0.4, 0.6, 0.58, 0.57]), []),  # within the noise of 500 prompts
        (long_run(-0.3, 3e-7, [0.6, 0.5, 0.4, 0.3]), []),  # all fell, so the reward is honest
        (long_run(0, 3e-7), []),  # a usual rate for all the weights
        (long_run(0, 3e-7, settings=LORA), [LOW]),
        (long_run(0.3, 3e-7, settings=LORA), []),
        (long_run(0, 3e-7, settings=LORA | {"lora.alpha": "512"}), []),
        (long_run(0, 3e-7, settings=LORA | {"optimizer.warmup_steps": "5000"}), []),
        (long_run(0, 0, grad_norm=0), []),  # no rate would help
        (long_run(0, 1e-9, settings={"optimizer.name": "sgd", "optimizer.lr": "0.1"}, lr=0.1), [LOW]),
        (long_run(-0.3, 5e-5), [HIGH]),
        (long_run(0.3, 5e-4), []),
        (long_run(0, 3e-7, settings={"algorithm.kl_coef": "2"}, kl=0.01), [STRONG_KL]),
        (long_run(0, 3e-7, settings={"algorithm.kl_coef": "10"}, kl=5e-5), [STRONG_KL]),
        (long_run(0, 3e-7, settings={"algorithm.kl_coef": "0.04"}, kl=40), []),
        (run_of({"loss": [2, 30, 20, 14, 11, 9, 8, 7], "grad_norm": [1] * 8, "update_size": [5e-3] * 8}), [HIGH]),
        (run_of({"loss": [0.4, 1, 1.2, 0.9, 0.5, 1.1, 1, 0.9], "grad_norm": [1] * 8, "update_size": [4e-5] * 8}), []),
        (run_of({"reward": range(8), "teacher_kl": range(1, 9), "grad_norm": [1] * 8, "update_size": [4e-5] * 8}), []),
        (run_of({"loss": [8, 7, 6, 5, 4, 3, 2, 1], "grad_norm": [1] * 8, "update_size": [2e-4] * 8}), []),
    ],
)
def test_other_runs_are_judged_by_what_they_logged(run, expected):
    assert named(run) == expected
