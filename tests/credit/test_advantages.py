"""From rewards to advantages, against the oracle."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.config.sections.training import AlgorithmConfig
from megatron_grpo.credit.advantages import compute_advantages, whiten
from megatron_grpo.errors import InputError
from tests.support import oracle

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
