"""An episode is the unit of every formula, so the rows that it is cut into change nothing."""

import random

import pytest

from tests.support import oracle
from tests.support.layouts import LIMIT, REDUCTIONS, named, train_cases
from tests.support.recorded import MAX_NEW_TOKENS, cut, dialogues, forgetful, replay_config
from tests.support.sweep import swept_after

OBJECTIVES = ["clip", "gspo", "cispo", "tests.support.custom:bounded_sequence_ratio"]


def random_case(folder, parallel, seed):
    draw = random.Random(seed)
    algorithm = {
        "objective": OBJECTIVES[seed % 4],
        "reduction": REDUCTIONS[seed % 5],
        "importance": ("none", "token", "sequence")[seed % 3],
        "whiten_advantages": draw.choice(("none", "step")),
        "epochs": 2,  # the second has ratios other than 1
    }
    train = {"micro_batch_tokens": draw.choice((1, 25, 60, 10_000)), "share_prompts": draw.random() < 0.8}
    optimizer = {"name": "sgd", "lr": 0.01, "max_grad_norm": None}
    return replay_config(folder, parallel=parallel, algorithm=algorithm, train=train, optimizer=optimizer)


@pytest.mark.parametrize(
    ("parallel", "seeds"),
    swept_after(1, [({}, range(4)), ({}, range(4, 12)), ({"data": 2, "context": 2}, range(12, 16))]),
    ids=named,
)
def test_any_cut_gives_the_update_of_one_masked_row(tiny_model, parallel, seeds):
    folder = tiny_model("qwen3")
    configs = {seed: random_case(folder, parallel, seed) for seed in seeds}
    cuts = {seed: (whole := dialogues(seed), cut(whole), cut(whole, seed)) for seed in seeds}
    results = iter(train_cases([(configs[seed], rows) for seed in seeds for rows in cuts[seed]]))
    for seed, config in configs.items():
        expected = oracle.train_step(
            oracle.load(folder), None, cuts[seed][0], config["algorithm"], 0.01, MAX_NEW_TOKENS
        )
        for _ in cuts[seed]:
            for actual, (_, gradients) in zip(next(results)["gradients"], expected, strict=True):
                assert oracle.worst_error(actual, gradients)[0] < 3 * LIMIT, config


def test_rows_taken_for_episodes_would_give_another_update(tiny_model):
    rows, model = cut(dialogues()), oracle.load(tiny_model("qwen3"))
    apart = [{key: value for key, value in row.items() if key != "episode"} for row in rows]
    one, other = (oracle.train_step(model, None, records, {})[0][1] for records in (rows, apart))
    assert oracle.worst_error(one, other)[0] > 0.1


def test_each_distinct_prefix_is_computed_once(tiny_model):
    rows = forgetful(cut(dialogues()))
    fed = [row["prompt_ids"] + row["completion_ids"][:-1] for row in rows]
    distinct = {tuple(ids[:length]) for ids in fed for length in range(1, len(ids) + 1)}
    configs = [replay_config(tiny_model("qwen3"), train={"share_prompts": share}) for share in (True, False)]
    merged, apart = (result["metrics"][0]["computed_tokens"] for result in train_cases([(c, rows) for c in configs]))
    assert (merged, apart) == (len(distinct), sum(map(len, fed)))
