"""The load-balancing loss of a mixture of experts, made independent of batching and layout.

For each layer with experts, f[e] is the share of the *update's* loss tokens that chose expert e, and a loss token with
router probabilities p costs experts·Σ f[e]·p[e]. The mean over layers takes the reducer's weights, like any
other term. Megatron's own versions take f from the micro-batch, so they would change with it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from megatron_grpo.backend.network import Network
from megatron_grpo.batching.packing import MicroBatch, sums_at_predictors
from megatron_grpo.models.layers.site import Routing


@contextmanager
def balancing_loss(
    network: Network, batches: Sequence[MicroBatch], token_weights: Sequence[torch.Tensor], coef: float
) -> Iterator[float]:
    """Measures f in one forward pass, and yields the loss. Backward passes inside add coef times its gradient."""
    model, ranks = network.model, network.ranks
    assert model.experts
    layers, per_token = model.routing_shape
    rows = _row_totals(network, batches, token_weights)
    chosen, probability_sums = torch.zeros(2, layers, model.experts.count, dtype=torch.float64, device=ranks.device)
    slopes = torch.zeros_like(probability_sums, dtype=torch.float32)

    def observe(batch: int, layer: int, routing: Routing, tile: slice) -> Routing:
        counts, weights = rows[batch][:, tile]
        weighted = weights @ routing.probabilities
        if torch.is_grad_enabled():
            return routing._replace(gates=_AddLoss.apply(routing.gates, coef * (weighted * slopes[layer]).sum()))
        # Whole numbers, so the sum is exact in any order.
        chosen[layer].index_add_(0, routing.chosen.flatten(), counts.double().repeat_interleave(per_token))
        probability_sums[layer] += weighted
        return routing

    with network.watching_routers(observe):
        with torch.no_grad():
            network.run(batches, lambda index, head: head.hidden.new_zeros(()))
        all_chosen, all_probability_sums = ranks.sum(torch.stack([chosen, probability_sums]))
        shares = all_chosen * per_token / all_chosen.sum(1, keepdim=True)
        slopes.copy_(exact_slopes := shares * model.experts.count / layers)
        yield (all_probability_sums * exact_slopes).sum().item()


def _row_totals(
    network: Network, batches: Sequence[MicroBatch], token_weights: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Return [2, rows that this rank's routers see]: how many loss tokens each row predicts, and their weight."""
    weights = [each.cpu()[batch.local_indices] for batch, each in zip(batches, token_weights, strict=True)]
    totals = (sums_at_predictors(batches, values) for values in (list(map(torch.ones_like, weights)), weights))
    pairs = (torch.stack(pair, 1) for pair in zip(*totals, strict=True))
    return [network.ranks.share_seen_by_routers(pair).T.to(network.ranks.device) for pair in pairs]


class _AddLoss(torch.autograd.Function):
    """Passes a tensor through, and backpropagates `loss` with it. So the loss works on any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, carrier: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, torch.ones((), device=grad.device)
