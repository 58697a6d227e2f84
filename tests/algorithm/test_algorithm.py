import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.algorithm.reducer import Reducer
from megatron_grpo.algorithm.schedule import learning_rate
from megatron_grpo.config.sections.training import AlgorithmConfig, OptimizerConfig
from megatron_grpo.credit.advantages import compute_advantages, whiten
from megatron_grpo.errors import InputError
from tests.support import oracle
from tests.support.layouts import REDUCTIONS

SCALES = ["group", "batch", "none"]


def advantages(rewards, **settings):
    return compute_advantages(rewards, AlgorithmConfig(**settings)).tolist()


@pytest.mark.parametrize("scale", SCALES)
def test_equal_rewards_give_exactly_zero(scale):
    """Also where the float32 mean is inexact, as for [10.1] * 16, and where some rewards are None."""
    rewards = [[10.1] * 16, [0.1] * 3, [0, 0], [1, 1], [-1, -1, None], [5], [None, None]]
    assert set(advantages(rewards, advantage_scale=scale)) == {0.0}


@given(
    st.lists(
        st.lists(st.none() | st.integers(-50, 50).map(lambda n: n / 10), min_size=1, max_size=6), min_size=1, max_size=5
    ),
    st.sampled_from(SCALES),
    st.sampled_from(["group_mean", "leave_one_out"]),
)
def test_advantages_match_the_formula(rewards, scale, baseline):
    settings = {"advantage_scale": scale, "advantage": baseline}
    records = [{"group": index, "reward": reward} for index, group in enumerate(rewards) for reward in group]
    assert advantages(rewards, **settings) == pytest.approx(oracle.advantages_of(records, settings), abs=1e-12)


def test_custom_advantages_see_only_scored_samples():
    assert advantages([[3.0, None, 1.0, 2.0], [None]], advantage="tests.support.custom:rank_advantages") == [
        1,
        0,
        -1,
        0,
        0,
    ]
    with pytest.raises(InputError, match="one advantage for each reward"):
        advantages([[1.0, 2.0]], advantage="tests.support.custom:wrong_shape")


def test_whitening_counts_loss_tokens_only():
    values = torch.tensor([4.0, 0.0, 1000.0], dtype=torch.float64)
    assert whiten(values, torch.tensor([1, 3, 0]))[:2].tolist() == pytest.approx([3**0.5, -(3**-0.5)])
    assert not whiten(values, torch.tensor([0, 0, 0])).any()
    assert not whiten(values * 0 + 0.1, torch.tensor([7, 3, 1])).any()


@given(
    st.lists(st.tuples(st.integers(0, 9), st.booleans(), st.integers(0, 2)), min_size=1, max_size=12),
    st.sampled_from(REDUCTIONS),
    st.integers(1, 4),
)
def test_weights_come_from_counts_summed_over_ranks(sequences, reduction, chunk):
    counts, opens_group, owners = map(torch.tensor, zip(*sequences, strict=True))
    group_of = opens_group.cumsum(0) - opens_group[0].long()
    records = [
        {"group": int(group), "reward": 0, "loss_mask": [0] + [1] * int(count)}
        for group, count in zip(group_of, counts, strict=True)
    ]

    def sum_over_data(local):
        assert local.dtype == torch.int64
        return local + counts * (owners != 0)

    weights = Reducer(reduction, 16, chunk).weigh(counts * (owners == 0), group_of, sum_over_data)
    assert weights.token_weight.tolist() == oracle.weights_of(records, reduction, 16, chunk)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup_steps": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "warmup_steps": 2, "min_lr_ratio": 0.5}, [0.5, 1, 1, 0.75]),
        ({"schedule": "cosine"}, [1, (1 + math.sqrt(0.5)) / 2, 0.5, (1 - math.sqrt(0.5)) / 2]),
        ({"schedule": "cosine", "warmup_steps": 8}, [1 / 8, 2 / 8, 3 / 8, 4 / 8]),
    ],
)
def test_schedules(settings, expected):
    config = OptimizerConfig(lr=1.0, **settings)
    assert [learning_rate(config, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(expected)
