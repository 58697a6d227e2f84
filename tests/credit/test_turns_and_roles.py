"""Credit for single calls and for roles, against the float64 oracle."""

import random
from itertools import groupby

import pytest

from megatron_grpo.config.sections.training import AlgorithmConfig
from megatron_grpo.credit.peers import teaches
from megatron_grpo.credit.turns import call_advantages
from megatron_grpo.records import EpisodeHeader, Score
from tests.support import oracle
from tests.support.layouts import LIMIT, REDUCTIONS, named, train_cases
from tests.support.recorded import MAX_NEW_TOKENS, cut, dialogues, replay_config
from tests.support.sweep import swept_after


def header(rewards, total=0.0, role=None):
    return EpisodeHeader(Score(total), 1, 1, "stop", 0, None, role=role, call_rewards=tuple(rewards))


def games(seed):
    """Two players, whose rewards have other means and spreads, and a judge that gets none."""
    rows = []
    for role, scale in (("x", 1), ("o", -5), ("judge", None)):
        for row in dialogues(seed + len(rows), groups=2):
            rows.append(row | {"role": role, "reward": scale and scale * row["reward"]})
    rows[4]["reward"] = None
    return sorted(rows, key=lambda row: (row["group"], row["episode"]))


def with_turns(rows):
    """Each stretch of loss tokens is a call. Its reward follows from its ids, however the episode is cut."""

    def calls(row):
        for is_sampled, run in groupby(enumerate(row["loss_mask"]), lambda pair: pair[1]):
            first, *_, last = [place for place, _ in run] * 2
            if is_sampled:
                yield [first, last + 1, random.Random(str(row["completion_ids"][first : last + 1])).random()]

    return [row | {"turns": list(calls(row))} for row in rows]


@pytest.mark.parametrize(
    ("parallel", "seeds"),
    swept_after(
        2,
        [
            ({}, range(5)),
            ({"data": 2, "context": 2}, range(5, 7)),
            ({"tensor": 2, "pipeline": 2, "sequence": True}, range(7, 12)),
        ],
    ),
    ids=named,
)
def test_the_update_is_the_oracles_however_the_episodes_are_cut(tiny_model, parallel, seeds):
    folder, cases = tiny_model("qwen3"), {}
    for seed in seeds:
        algorithm = {
            "objective": ("clip", "gspo", "cispo", "sft")[seed % 4],
            "reduction": REDUCTIONS[seed % 5],
            "advantage": ("group_mean", "leave_one_out")[seed % 2],
            "advantage_scale": ("group", "none", "batch")[seed % 3],
            "whiten_advantages": ("step", "none", "update")[seed // 2 % 3],
            "turn_weight": 0.0 if seed % 4 == 3 else 0.7,
            "turn_discount": (1.0, 0.5, 0.0)[seed // 2 % 3],
            "updates_per_step": 2,  # the second has ratios other than 1
        }
        optimizer, train = {"name": "sgd", "lr": 0.01, "max_grad_norm": None}, {"micro_batch_tokens": 1 + 30 * seed}
        cases[seed] = replay_config(folder, parallel=parallel, algorithm=algorithm, optimizer=optimizer, train=train)
    cuts = {seed: (with_turns(games(seed)), with_turns(cut(games(seed)))) for seed in seeds}
    results = iter(train_cases([(cases[seed], rows) for seed in seeds for rows in cuts[seed]]))
    for seed, config in cases.items():
        expected = oracle.train_step(
            oracle.load(folder), None, cuts[seed][0], config["algorithm"], 0.01, MAX_NEW_TOKENS
        )
        for result in (next(results), next(results)):
            updates = zip(result["gradients"], result["metrics"][0]["updates"], expected, strict=True)
            for actual, metrics, (loss, gradients) in updates:
                assert oracle.worst_error(actual, gradients)[0] < 3 * LIMIT, config
                assert metrics["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-5), config


def test_a_call_is_compared_with_the_same_call_of_the_scored_episodes_that_have_one():
    config = AlgorithmConfig(turn_weight=2, turn_discount=0.5, advantage_scale="none")
    peers = [header([1, 2, 4]), header([0, 2]), header([5]), header([9, 9, 9], total=None)]
    gains = [each.tolist() for each in call_advantages(peers, config)]
    # The returns are [3, 4, 4], [1, 2] and [5].
    assert gains == [[0, 2, 0], [-4, -2], [4], [0, 0, 0]]


def test_the_same_rewards_in_another_order_give_equal_returns():
    gains = call_advantages([header([0.1, 0.2, 0.3]), header([0.3, 0.2, 0.1])], AlgorithmConfig(turn_weight=1))
    assert [each[0] for each in gains] == [0, 0]


def test_a_group_teaches_only_if_one_role_differs_within_itself_or_its_calls_do():
    same_winner = [header([], 1, "x"), header([], -1, "o")] * 2
    assert not teaches(same_winner, AlgorithmConfig())
    assert teaches([*same_winner, header([], 1, "o")], AlgorithmConfig())
    early_or_late = [header([1, 0], 1), header([0, 1], 1)]
    assert not teaches(early_or_late, AlgorithmConfig())
    assert teaches(early_or_late, AlgorithmConfig(turn_weight=1))
