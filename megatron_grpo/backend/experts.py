"""A mixture of experts whose number of operators does not depend on its number of experts.

A rank routes its own rows. Under expert TP, its peers' rows are gathered, as each holds a slice of every local expert.
Under EP, rows then travel to the ranks that hold their experts. Only that exchange makes the host wait, for its sizes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from megatron_grpo.backend.accumulation import float32_linear, grouped_linear
from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.layer_functions import Grouping, swiglu
from megatron_grpo.models.architecture import Experts


class Routing(NamedTuple):
    probabilities: torch.Tensor  # float32 [rows, experts]
    chosen: torch.Tensor  # [rows, per_token]
    gates: torch.Tensor  # float32 [rows, per_token]


class Router(torch.nn.Module):
    def __init__(self, config: Any, experts: Experts) -> None:
        super().__init__()
        self._experts = experts
        self.weight = _parameter(experts.count, config.hidden_size, config, sequence_parallel=config.sequence_parallel)

    def forward(self, hidden: torch.Tensor) -> Routing:
        probabilities = float32_linear(hidden, self.weight).softmax(1)
        gates, chosen = probabilities.topk(self._experts.per_token, 1)
        return Routing(
            probabilities, chosen, gates / gates.sum(1, keepdim=True) if self._experts.renormalize else gates
        )


class ExpertLayer(torch.nn.Module):
    """Takes the place of a layer's MLP. Selective recomputation covers all but the routing."""

    def __init__(self, config: Any, experts: Experts, kernels: Kernels) -> None:
        super().__init__()
        self._count, self._kernels = experts.count, kernels
        self._recompute = config.recompute_granularity == "selective"
        self._tensor_group = parallel_state.get_expert_tensor_parallel_group()
        self._expert_group = parallel_state.get_expert_model_parallel_group()
        self._held = experts.count // self._expert_group.size()
        width = self._held * experts.width // self._tensor_group.size()
        self.router = Router(config, experts)
        # The local experts lie side by side, as in one wide MLP. The mark sums gradients over the experts' replicas.
        self.gate_up = _parameter(2 * width, config.hidden_size, config, allreduce=False)
        self.down = _parameter(config.hidden_size, width, config, allreduce=False)

    def forward(self, hidden: torch.Tensor, **unused: Any) -> tuple[torch.Tensor, None]:
        """[rows, 1, H] to the same, and no bias."""
        hidden = hidden.squeeze(1)
        _, chosen, gates = self.router(hidden)
        by_expert = Grouping.of(self._from_tensor_peers(chosen), self._count, self._kernels)
        exchange = _Exchange(by_expert, self._expert_group) if self._expert_group.size() > 1 else None
        mix = partial(self._mix, by_expert, exchange)
        recompute = self._recompute and torch.is_grad_enabled()
        mixed = tensor_parallel.checkpoint(mix, False, hidden, gates) if recompute else mix(hidden, gates)
        return mixed.unsqueeze(1), None

    def _mix(
        self, by_expert: Grouping, exchange: "_Exchange | None", hidden: torch.Tensor, gates: torch.Tensor
    ) -> torch.Tensor:
        rows = by_expert.permute(self._from_tensor_peers(hidden))
        gates = by_expert.permute_gates(self._from_tensor_peers(gates))
        if exchange is None:
            rows = self._run_experts(rows, gates, by_expert)
        else:
            rows = exchange.send_back(self._run_experts(*exchange.send(rows, gates), exchange.arrivals))
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(
            by_expert.combine(rows), group=self._tensor_group
        )

    def _run_experts(self, rows: torch.Tensor, gates: torch.Tensor, grouping: Grouping) -> torch.Tensor:
        """The gates scale the activations and not the outputs, which backward then need not keep."""
        held = (self._held, -1)
        projected = grouped_linear(rows, self.gate_up, lambda stack: stack.unflatten(0, held), grouping)
        activated = swiglu(projected, gates, self._kernels)
        return grouped_linear(activated, self.down, lambda stack: stack.unflatten(1, held).transpose(0, 1), grouping)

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


@contextmanager
def watching_routers(chunks: Sequence[Any], watch: Callable[[int, int, Routing], Routing]) -> Iterator[None]:
    """`watch(layer, micro-batch, routing)` sees each routing, a recomputed one too, and returns the one to use."""
    batch = 0

    def enter_layer(layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal batch
        batch = kwargs["packed_seq_params"].index

    def leave_router(layer: int, router: Router, args: Any, routing: Routing) -> Routing:
        return watch(layer, batch, routing)

    with ExitStack() as hooks:
        for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
            hooks.enter_context(layer.register_forward_pre_hook(enter_layer, with_kwargs=True))
            hooks.enter_context(layer.mlp.router.register_forward_hook(partial(leave_router, layer.layer_number - 1)))
        yield


def _parameter(rows: int, columns: int, config: Any, **marks: bool) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(torch.empty(rows, columns, dtype=config.params_dtype))
    vars(parameter).update(marks)
    return parameter
