import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.algorithm.reducer import Reducer
from megatron_grpo.algorithm.schedule import learning_rate
from megatron_grpo.config.sections.training import OptimizerConfig
from tests.support import oracle
from tests.support.layouts import REDUCTIONS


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
