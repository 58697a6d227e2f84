"""Off-policy updates: several parts and epochs move the weights, so ratios, clipping and KL all take effect."""

import random

import pytest

from tests.support import oracle
from tests.support.layouts import named, train_steps
from tests.support.off_policy import LR, OFF_POLICY, TEMPERATURE, config_for, with_sampler_logprobs
from tests.support.recorded import skewed_records
from tests.support.sweep import swept_after

ALGORITHMS = [
    {"clip_high": 0.28, "kl_coef": 0.3, "entropy_coef": 0.05},
    {"dual_clip": 1.1, "advantage": "leave_one_out", "advantage_scale": "none", "reduction": "constant"},
    {"objective": "gspo", "clip_low": 0.03, "clip_high": 0.04, "reduction": "sequence_mean", "kl_coef": 0.2},
    {"objective": "cispo", "clip_high": 0.1, "advantage_scale": "batch", "kl_coef": 0.2, "kl_estimator": "k2"},
    {"whiten_advantages": "step", "kl_coef": 0.1, "kl_estimator": "k1", "reduction": "prompt_mean"},
    {"whiten_advantages": "update", "reduction": "micro_batch_mean", "baseline_micro_batch": 3},
    {"importance": "token", "importance_cap": 1.2},
    {"importance": "token", "importance_mode": "mask", "importance_cap": 1.2, "objective": "gspo"},
    {"importance": "sequence", "objective": "cispo", "entropy_coef": 0.05},
    {"objective": "tests.support.custom:bounded_sequence_ratio", "kl_coef": 0.1},
]


@pytest.fixture(scope="module")
def cases(tiny_model):
    folder, draw = tiny_model("qwen3"), random.Random(0)
    records = with_sampler_logprobs(folder, skewed_records(), lambda: draw.uniform(-0.4, 0.4))
    expected = [
        oracle.train_step(
            oracle.load(folder), oracle.load(folder), records, OFF_POLICY | a, LR, temperature=TEMPERATURE
        )
        for a in ALGORITHMS
    ]
    return folder, records, expected


@pytest.mark.parametrize(
    "parallel", swept_after(1, [{}, {"tensor": 2}, {"data": 2}, {"context": 2, "pipeline": 2}]), ids=named
)
def test_every_update_matches(cases, parallel):
    folder, records, expected = cases
    results = train_steps([config_for(folder, OFF_POLICY | a, parallel) for a in ALGORITHMS], [records])
    for algorithm, result, updates in zip(ALGORITHMS, results, expected, strict=True):
        reported = result["metrics"][0]["updates"]
        assert len(updates) == 4
        for (loss, gradients), actual, report in zip(updates, result["gradients"], reported, strict=True):
            # Later updates start from weights that already differ by rounding.
            assert oracle.worst_error(actual, gradients)[0] < 3e-5, algorithm
            assert report["loss"] == pytest.approx(loss, abs=1e-5), algorithm
        assert reported[0]["clip_fraction"] == 0  # dropout is off, so the first update's ratio is 1
        if ":" not in algorithm.get("objective", ""):
            assert result["metrics"][0]["clip_fraction"] > 0, algorithm


def test_importance_weights_scale_every_loss_path(tiny_model):
    """A sampler 100 times as likely to emit each token shrinks the gradient 100 times."""
    folder = tiny_model("llama")
    records = [
        record | {"completion_ids": record["completion_ids"][:1], "loss_mask": None} for record in skewed_records()
    ]
    records = with_sampler_logprobs(folder, records, lambda: 4.605170186)
    objectives = ["clip", "gspo", "cispo", "tests.support.custom:bounded_sequence_ratio"]
    levels = ["none", "token", "sequence"]
    configs = [config_for(folder, {"objective": o, "importance": i}, {}) for o in objectives for i in levels]
    norms = [result["metrics"][0]["grad_norm"] for result in train_steps(configs, [records])]
    for plain, by_token, by_sequence in zip(norms[::3], norms[1::3], norms[2::3], strict=True):
        assert [by_token, by_sequence] == pytest.approx([plain / 100] * 2, rel=1e-4)


def test_recorded_logprobs_never_serve_as_old(tiny_model):
    folder, records = tiny_model("llama"), skewed_records()
    config = config_for(folder, {}, {})
    (plain,) = train_steps([config], [records])
    (shifted,) = train_steps([config], [with_sampler_logprobs(folder, records, lambda: -0.5)])
    assert oracle.worst_error(shifted["gradients"][0], plain["gradients"][0])[0] == 0
    assert plain["metrics"][0]["logprob_gap"] is None
    assert shifted["metrics"][0]["logprob_gap"] == pytest.approx(0.5, abs=1e-5)
