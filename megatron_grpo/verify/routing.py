"""The experts that the trainer chose for each token of each row."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from megatron_grpo.backend.network import Network
from megatron_grpo.batching.order import prefixes_of
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.batching.tree import RowId
from megatron_grpo.models.layers.site import Routing
from megatron_grpo.records import ROUTING, Group
from megatron_grpo.verify.subject import trained_rows


def record_routing(network: Network, batches: list[MicroBatch]) -> dict[RowId, torch.Tensor]:
    """For each row, [the tokens that were computed, layers with experts, per token]. Collective."""
    seen: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)

    def keep(index: int, layer: int, routing: Routing, tile: slice) -> Routing:
        seen[index, layer].append(routing.chosen.cpu())
        return routing

    with network.watching_routers(keep):
        network.logprobs(batches)
    ranks = network.ranks
    # The ranks count through TP and then CP, as a micro-batch's tokens do.
    shares: dict[tuple[int, int, int], list[torch.Tensor]] = defaultdict(list)
    for data, theirs in ranks.gather((ranks.place.data, seen)):
        for (index, layer), chosen in theirs.items():
            shares[data, index, layer] += chosen
    routing: dict[RowId, torch.Tensor] = {}
    own = []
    for index, (batch, prefixes) in enumerate(zip(batches, prefixes_of(batches), strict=True)):
        layers = range(len(network.model.expert_layers))
        tokens = torch.stack([torch.cat(shares[ranks.place.data, index, layer]) for layer in layers], 1)
        own.append(tokens[batch.places])
        by_key = torch.cat([own[each] for each in (*prefixes, index)])
        routing |= {row: by_key[[key for piece in path for key in piece]] for row, path in batch.paths.items()}
    return {row: chosen for share in ranks.from_leaders(routing) for row, chosen in share.items()}


def share_that_differs(actual: Mapping[RowId, torch.Tensor], expected: Mapping[RowId, torch.Tensor]) -> float:
    pairs = [(chosen.sort().values, expected[row][: len(chosen)].sort().values) for row, chosen in actual.items()]
    return torch.cat([one != other for one, other in pairs]).double().mean().item()


def sampler_routing(groups: Sequence[Group]) -> dict[RowId, torch.Tensor]:
    return {name: torch.from_numpy(row.inputs[ROUTING]).long() for name, row in trained_rows(groups).items()}
