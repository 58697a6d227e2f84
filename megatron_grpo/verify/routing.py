"""The experts that the trainer chose for each token of each sequence."""

from collections import defaultdict

import torch

from megatron_grpo.backend.experts import Routing, watching_routers
from megatron_grpo.backend.network import Network
from megatron_grpo.batching.packing import MicroBatch


def record_routing(network: Network, batches: list[MicroBatch]) -> dict[int, torch.Tensor]:
    """For each sequence, [the tokens that were computed, layers, experts for each token]. Collective."""
    seen: dict[tuple[int, int], torch.Tensor] = {}

    def keep(layer: int, index: int, routing: Routing) -> Routing:
        seen[index, layer] = routing.chosen.cpu()
        return routing

    with watching_routers(network.chunks, keep):
        network.logprobs(batches)
    ranks = network.ranks
    shares = defaultdict(list)  # the ranks count through TP and then CP, as a micro-batch's rows do
    for data, theirs in ranks.gather((ranks.place.data, seen)):
        for (index, layer), chosen in theirs.items():
            shares[data, index, layer].append(chosen)
    routing = {}
    for index, batch in enumerate(batches):
        rows = torch.stack([torch.cat(shares[ranks.place.data, index, i]) for i in range(network.model.layers)], 1)
        rows = rows if batch.key_order is None else rows[batch.key_order]
        for sequence, (prompt, fed) in zip(batch.sequences, batch.paths, strict=True):
            routing[sequence] = rows[[*prompt, *fed]]
    return {sequence: chosen for share in ranks.from_leaders(routing) for sequence, chosen in share.items()}
