"""Sampling among the likeliest tokens."""

from collections import Counter

import pytest
import torch

from megatron_grpo.kernels.head import sampling


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.5, 0.0, 0.25, 0.15]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3, 0]),
        ({"top_p": 0.8}, [0, 0.5 / 0.9, 0, 0.25 / 0.9, 0.15 / 0.9]),
    ],
)
def test_tokens_follow_the_distribution(settings, expected):
    logits = torch.tensor([0.1, 0.5, 0.0, 0.25, 0.15]).log().expand(1000, 5)
    uniforms = torch.arange(1000, dtype=torch.float64) / 1000
    tokens = sampling.sample_likeliest(logits, 1.0, uniforms, settings.get("top_k"), settings.get("top_p", 1.0))
    assert [Counter(tokens.tolist())[token] / 1000 for token in range(5)] == pytest.approx(expected, abs=2e-3)
