"""The policy's log-probs of a few rows, outside any update."""

from collections.abc import Sequence

import torch

from megatron_grpo.algorithm.objectives import HeadInput
from megatron_grpo.backend.network import Network
from megatron_grpo.config import Config
from megatron_grpo.learner.dealing import deal_forward_only, distribute_groups
from megatron_grpo.records import Episode, Row, Score


@torch.no_grad()
def score_tokens(network: Network, config: Config, rows: Sequence[Row], temperature: float = 1.0) -> list[torch.Tensor]:
    """Of each row's loss tokens. Collective; every rank has the rows."""
    ranks = network.ranks
    rollouts = distribute_groups([tuple(Episode((row,), Score(None)) for row in rows)], config, ranks)
    batches, _ = deal_forward_only(rollouts, config, network.model, ranks)
    lengths = [row.loss_tokens for row in rows]
    logprobs = torch.zeros(sum(lengths))

    def keep(index: int, head: HeadInput) -> torch.Tensor:
        values = head.at(temperature).logprobs()
        if ranks.place.tensor == ranks.place.context == 0:  # the last stage's other ranks have the same values
            for row, part in zip(batches[index].episodes, values.split(batches[index].lengths), strict=True):
                logprobs.split(lengths)[row].copy_(part)
        return values.new_zeros(())

    network.run(batches, keep)
    return list(ranks.sum(logprobs).split(lengths))
