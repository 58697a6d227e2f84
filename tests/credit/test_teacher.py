"""Updates with a teacher of another family and size, against the float64 oracle."""

import functools
import math

import pytest
import torch

from tests.support import oracle
from tests.support.layouts import LIMIT, named, train_cases
from tests.support.recorded import cut, dialogues, forgetful, replay_config
from tests.support.sweep import swept_after

RECORDS = forgetful(cut(dialogues(groups=2)))
RECORDS += [record | {"group": 2, "reward": 1.0} for record in RECORDS[:2]]  # with no advantage from its rewards
RECORDS += [
    {
        "step": 1,
        "group": 3,
        "prompt_ids": [5, 260],
        "completion_ids": [7, 260, 9],
        "logprobs": [-5.0] * 3,
        "reward": 0.0,
    }
]
COEF, TEMPERATURE, LR = 0.7, 0.8, 0.02
ALGORITHMS = {
    "plain": {"whiten_advantages": "step"},
    "moving": {"updates_per_step": 2, "epochs": 2, "kl_coef": 0.1, "dual_clip": 1.5, "importance": "token"},
    "gspo": {"objective": "gspo", "reduction": "sequence_mean"},
}


@functools.cache
def expected(student, teacher, algorithm):
    model, teacher = oracle.load(student), oracle.load(teacher)
    episodes = oracle.episodes_of(RECORDS)
    gaps = torch.cat([oracle.forward(model, each)[0] - oracle.taught(teacher, each) for each in episodes])
    settings = {"lr": LR, "temperature": TEMPERATURE, "teacher": (teacher, COEF)}
    return gaps.nanmean().item(), oracle.train_step(
        model, oracle.load(student), RECORDS, ALGORITHMS[algorithm], **settings
    )


def config_for(student, teacher, algorithm, **sections):
    optimizer = {"name": "sgd", "lr": LR, "max_grad_norm": None}
    sections |= {"algorithm": ALGORITHMS[algorithm], "rollout": {"temperature": TEMPERATURE}, "optimizer": optimizer}
    return replay_config(student, teacher=teacher | {"coef": COEF}, **sections)


def assert_matches(result, student, teacher, algorithm):
    reverse_kl, updates = expected(student, teacher, algorithm)
    (metrics,) = result["metrics"]
    assert metrics["teacher_kl"] == pytest.approx(reverse_kl, rel=LIMIT)
    for number, (actual, (loss, wanted)) in enumerate(zip(result["gradients"], updates, strict=True)):
        limit = 3 * LIMIT if number else LIMIT  # a later update starts from the earlier ones' rounding
        error, name = oracle.worst_error(actual, wanted)
        assert error < limit, (algorithm, number, name)
        assert metrics["updates"][number]["loss"] == pytest.approx(loss, abs=limit)


@pytest.mark.parametrize(
    ("parallel", "train"),
    swept_after(
        1,
        [
            ({}, {}),
            ({"tensor": 2, "sequence": True, "context": 2}, {"micro_batch_tokens": 40}),
            ({"pipeline": 2, "virtual_pipeline": 2, "data": 2, "expert": 2}, {"micro_batch_tokens": 30}),
        ],
    ),
    ids=named,
)
def test_updates_equal_the_oracles(tiny_model, parallel, train):
    # Each teacher has another width and depth. One has more ids than its student, and the other lacks the last.
    sparse = tiny_model("glm4_moe", hidden_size=48, num_hidden_layers=5, vocab_size=300)
    dense = tiny_model("granite", hidden_size=16, num_hidden_layers=6, vocab_size=260)
    cases = [(tiny_model(), sparse, algorithm) for algorithm in ALGORITHMS] + [
        (tiny_model("qwen3_moe"), dense, "plain")
    ]
    configs = [
        config_for(student, {"path": teacher}, name, parallel=parallel, train=train) for student, teacher, name in cases
    ]
    for result, case in zip(train_cases([(config, RECORDS) for config in configs]), cases, strict=True):
        assert_matches(result, *case)


def test_recorded_logprobs_give_the_update_of_their_teacher(tiny_model):
    student, teacher = tiny_model(), tiny_model("granite", hidden_size=16, num_hidden_layers=6, vocab_size=260)
    model, records = oracle.load(teacher), []
    for record in RECORDS:
        values = oracle.taught(model, {"rows": [record | {"loss_mask": None}]}).tolist()
        records.append(record | {"teacher_logprobs": [None if math.isnan(value) else value for value in values]})
    assert any(None in record["teacher_logprobs"] for record in records)
    config = config_for(student, {"urls": ["http://127.0.0.1:9"]}, "moving", parallel={"data": 2})  # it is never asked
    assert_matches(train_cases([(config, records)])[0], student, teacher, "moving")
