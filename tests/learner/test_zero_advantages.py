"""Sequences of zero advantage get no backward pass, and nothing else shows it."""

import pytest

from tests.support import oracle
from tests.support.layouts import credited_records, named, on_layout, train_steps
from tests.support.off_policy import LR, OFF_POLICY, TEMPERATURE, config_for, with_sampler_logprobs
from tests.support.recorded import replay_config, skewed_records
from tests.support.sweep import swept_after

ALGORITHMS = [
    {},
    {"objective": "gspo", "reduction": "sequence_mean"},
    {"objective": "cispo", "reduction": "prompt_mean"},
    {"whiten_advantages": "update"},  # which moves the zeros away from 0
    {"entropy_coef": 0.05},
    {"kl_coef": 0.3},
]


def records_with_zeros():
    """Group 0's long completion sits at its group's mean, and group 3 has equal rewards."""
    records = skewed_records()
    for record, reward in zip([*records[:3], *records[-3:]], (0.0, 0.5, 1.0, 0.7, 0.7, 0.7), strict=True):
        record["reward"] = reward
    return records


@pytest.mark.parametrize("parallel", swept_after(1, [{}, {"data": 2, "pipeline": 2, "virtual_pipeline": 2}]), ids=named)
def test_updates_and_diagnostics_are_those_of_a_full_pass(tiny_model, parallel):
    folder = tiny_model("qwen3")
    records = with_sampler_logprobs(folder, records_with_zeros(), lambda: 0.25)
    algorithms = [OFF_POLICY | algorithm for algorithm in ALGORITHMS]
    *results, unskipped = train_steps(
        [config_for(folder, a, parallel) for a in [*algorithms, OFF_POLICY | {"entropy_coef": 1e-30}]], [records]
    )
    for algorithm, result in zip(algorithms, results, strict=True):
        models = oracle.load(folder), oracle.load(folder)
        updates = oracle.train_step(*models, records, algorithm, LR, temperature=TEMPERATURE)
        for (_, gradients), actual in zip(updates, result["gradients"], strict=True):
            assert oracle.worst_error(actual, gradients)[0] < 3e-5, algorithm
    for key in ("loss", "loss_tokens", "entropy", "logprob_gap", "clip_fraction"):
        assert results[0]["metrics"][0][key] == pytest.approx(unskipped["metrics"][0][key], abs=1e-5), key


def _sequences_in_backward(build, config, records):
    learner, seen = build(config), []
    backward = learner.policy.backward

    def watched(batches, loss_of):
        seen.extend(sequence for batch in batches for sequence in batch.episodes)
        return backward(batches, loss_of)

    learner.policy.backward = watched
    learner.learn(1, credited_records(learner, records))
    return sorted(seen)


def test_they_get_no_backward_pass(tiny_model):
    config = replay_config(tiny_model("qwen3"))
    # 5 is masked, and 9 has no reward.
    assert on_layout(config, _sequences_in_backward, config, records_with_zeros()) == [[0, 2, 3, 4, 6, 7, 8]]


@pytest.mark.parametrize("parallel", [{}, {"data": 2, "overlap_grad_reduce": True}], ids=named)
def test_adam_still_steps_when_every_advantage_is_zero(tiny_model, parallel):
    steps = [skewed_records(), [record | {"reward": 1.0} for record in skewed_records(step=2)]]
    skipped, unskipped = train_steps(
        [
            replay_config(tiny_model("qwen3"), parallel=parallel, algorithm=algorithm, optimizer={"lr": 1e-2})
            for algorithm in ({}, {"entropy_coef": 1e-30})
        ],
        steps,
    )
    assert skipped["metrics"][1]["grad_norm"] == 0
    assert skipped["metrics"][1]["skipped_updates"] == 0
    assert oracle.worst_error(skipped["weights"], unskipped["weights"])[0] < 1e-6
