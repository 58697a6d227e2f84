"""A teacher on the trainer's ranks. It runs forward on the student's own trees, through the same fused head."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from megatron_grpo.algorithm.objectives import HeadInput
from megatron_grpo.backend.network import Network
from megatron_grpo.batching.headers import Rollouts, describe
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.config import Config
from megatron_grpo.kernels.head.chunks import fused_linear_logprobs
from megatron_grpo.learner.dealing import deal_forward_only, values_at_loss_tokens
from megatron_grpo.models import ModelSource
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Group


class Teacher:
    """Every method is collective."""

    def __init__(self, source: ModelSource, config: Config, ranks: Ranks, dtype: torch.dtype) -> None:
        self._config, self._ranks = config, ranks
        self.network = Network(source, config, ranks, dtype, temperature=1.0)

    @torch.no_grad()
    def logprobs(self, batches: Sequence[MicroBatch], temperature: float | None = None) -> list[torch.Tensor | None]:
        """As `Network.logprobs`. An id beyond the teacher's vocabulary gets NaN; as input, its last id stands in."""
        last = self.network.model.vocab_size - 1
        results: list[torch.Tensor | None] = [None] * len(batches)

        def keep(index: int, head: HeadInput) -> torch.Tensor:
            softmax = (head.at(temperature) if temperature else head).softmax
            local_logprobs, _ = fused_linear_logprobs(head.hidden, head.weight, head.targets.clamp(max=last), softmax)
            results[index] = head.gather_loss_tokens(local_logprobs.masked_fill(head.targets > last, torch.nan))
            return local_logprobs.new_zeros(())

        self.network.run([replace(batch, tokens=batch.tokens.clamp(max=last)) for batch in batches], keep)
        return results

    def gaps(self, groups: Sequence[Group]) -> torch.Tensor:
        """(sampler − teacher) log-probs of the leaders' groups. Each loss token is in the result of one rank.

        The groups are an evaluation's. The sampler's log-probs are at its temperature, or at 1 if it is greedy.
        """
        ranks, gaps = self._ranks, [torch.zeros(0)]
        shares = ranks.from_leaders([describe(group, self._config) for group in groups])
        held = dict(enumerate(groups, sum(map(len, shares[: ranks.place.data]))))
        rollouts = Rollouts([header for share in shares for header in share], held)
        if any(episode.loss_tokens for episode in rollouts.episodes):
            batches, rows = deal_forward_only(rollouts, self._config, self.network.model, ranks)
            taken = self.logprobs(batches, self._config.eval.temperature)
            for batch, logprobs in zip(batches, taken, strict=True):
                if logprobs is not None and ranks.place.tensor == ranks.place.context == 0:
                    gaps.append(values_at_loss_tokens(batch, rows, lambda row: row.logprobs) - logprobs.cpu())
        return torch.cat(gaps)
