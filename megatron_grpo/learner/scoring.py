"""A model's log-probs of some rows, outside any update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from megatron_grpo.batching.headers import Rollouts, merge_trees
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.config import Config
from megatron_grpo.learner.dealing import deal, distribute_groups, planner_for
from megatron_grpo.records import Episode, Row, Score

if TYPE_CHECKING:  # Megatron takes seconds to import, and `eval` may need none
    from megatron_grpo.backend.network import Network


def score_rollouts(
    network: Network, config: Config, rollouts: Rollouts, temperature: float
) -> list[tuple[MicroBatch, torch.Tensor]]:
    """Micro-batches with the log-probs of their loss tokens. Each is in the result of just one rank. Collective."""
    ranks = network.ranks
    plan = planner_for(rollouts.headers, config, network.model, ranks.layout).plan(merge_trees(rollouts))
    batches = deal(rollouts, plan, config, ranks)
    scored = zip(batches, network.logprobs(batches, temperature), strict=True)
    if ranks.place.tensor or ranks.place.context:  # they have the same values as the first
        return []
    return [(batch, logprobs.cpu()) for batch, logprobs in scored if logprobs is not None]


def score_tokens(network: Network, config: Config, rows: Sequence[Row], temperature: float = 1.0) -> list[torch.Tensor]:
    """The log-probs of each row's loss tokens. Collective; every rank has the rows, and gets the result."""
    rollouts = distribute_groups([tuple(Episode((row,), Score(None)) for row in rows)], config, network.ranks)
    lengths = [row.loss_tokens for row in rows]
    logprobs = torch.zeros(sum(lengths))
    for batch, values in score_rollouts(network, config, rollouts, temperature):
        for row, part in zip(batch.episodes, values.split(batch.lengths), strict=True):
            logprobs.split(lengths)[row].copy_(part)
    return list(network.ranks.sum(logprobs).split(lengths))
