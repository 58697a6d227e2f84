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
@pytest.mark.parametrize("cap", [None, 12.0])
def test_tokens_follow_the_distribution(settings, expected, cap):
    logits = torch.tensor([0.1, 0.5, 1e-9, 0.25, 0.15]).log().expand(1000, 5) + 11
    logits = cap * (logits / cap).atanh() if cap else logits
    uniforms = torch.arange(1000, dtype=torch.float64) / 1000
    tokens = sampling.sample_likeliest(logits, 1.0, uniforms, settings.get("top_k"), settings.get("top_p", 1.0), cap)
    assert [Counter(tokens.tolist())[token] / 1000 for token in range(5)] == pytest.approx(expected, abs=2e-3)
