"""Take rows to their experts, and back.

A rank routes its own rows. Under expert TP, its peers' rows are gathered, as each holds a slice of every local expert.
Under EP, rows then travel to the ranks that hold their experts. Only that exchange makes the host wait, for its sizes.
"""

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.layers.functions import Grouping
from megatron_grpo.models.layers.site import RunExperts


class Dispatch:
    """Runs rows through their experts, collectively. `chosen` is [rows, per token], among `count` experts."""

    def __init__(self, chosen: torch.Tensor, count: int, kernels: Kernels) -> None:
        self._tensor_group = parallel_state.get_expert_tensor_parallel_group()
        self._by_expert = Grouping.of(self._from_tensor_peers(chosen), count, kernels)
        group = parallel_state.get_expert_model_parallel_group()
        self._exchange = _Exchange(self._by_expert, group) if group.size() > 1 else None

    def mix(self, run: RunExperts, hidden: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        by_expert, exchange = self._by_expert, self._exchange
        rows = by_expert.permute(self._from_tensor_peers(hidden))
        gates = by_expert.permute_gates(self._from_tensor_peers(gates))
        if exchange is None:
            rows = run(rows, gates, by_expert)
        else:
            rows = exchange.send_back(run(*exchange.send(rows, gates), exchange.arrivals))
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(
            by_expert.combine(rows), group=self._tensor_group
        )

    def _from_tensor_peers(self, values: torch.Tensor) -> torch.Tensor:
        return tensor_parallel.gather_from_sequence_parallel_region(values, group=self._tensor_group)


class _Exchange:
    """Takes rows that are sorted by expert to the EP ranks that hold those experts, and back. Collective."""

    def __init__(self, by_expert: Grouping, group: dist.ProcessGroup) -> None:
        self._group = group
        leaving = by_expert.ends.diff(prepend=by_expert.ends.new_zeros(1)).view(group.size(), -1)  # [rank, its expert]
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=group)
        self._sent, self._received = torch.stack([leaving, arriving]).sum(2).tolist()
        # Rows arrive sorted by their sender first.
        held = leaving.shape[1]
        experts = torch.arange(held, device=leaving.device).repeat(group.size())
        experts = experts.repeat_interleave(arriving.flatten(), output_size=sum(self._received))
        self.arrivals = Grouping.of(experts[:, None], held, by_expert.kernels)

    def send(self, rows: torch.Tensor, gates: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, gates = (tensor_parallel.all_to_all(self._group, x, self._received, self._sent) for x in (rows, gates))
        return self.arrivals.permute(rows), self.arrivals.permute_gates(gates)

    def send_back(self, rows: torch.Tensor) -> torch.Tensor:
        return tensor_parallel.all_to_all(self._group, self.arrivals.combine(rows), self._sent, self._received)
