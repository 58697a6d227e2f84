"""gpt-oss's experts. They have biases, and a layer stores them all in four tensors, as [experts, inputs, outputs]."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from megatron_grpo.kernels.layers.elementwise import SWIGLU, Gating
from megatron_grpo.kernels.layers.functions import Grouping, swiglu
from megatron_grpo.models.layers.experts import Experts
from megatron_grpo.models.layers.site import Site, Tensor
from megatron_grpo.models.weights import Role, Run, Table, Weight


@dataclass(frozen=True)
class StackedExperts(Experts):
    gating: Gating = SWIGLU

    def _routed_table(self, hidden: int) -> Table:
        def stack(name: str, *sizes: int, dim: int) -> Weight:
            shape = (self.count, *sizes)
            return Weight(Role.EXPERT, (Run(f"mlp.experts.{name}", shape, 0, shape[dim]),), dim, stacked=True)

        return {
            "experts_gate_up.weight": stack("gate_up_proj", hidden, 2 * self.width, dim=2),
            "experts_gate_up.bias": stack("gate_up_proj_bias", 2 * self.width, dim=1),
            "experts_down.weight": stack("down_proj", self.width, hidden, dim=1),
            # Expert TP sums its ranks' outputs, so each adds only some columns of this one.
            "experts_down.bias": stack("down_proj_bias", hidden, dim=1),
        }

    def _run(self, site: Site, rows: Tensor, gates: Tensor, grouping: Grouping) -> Tensor:
        # A product picks each row's bias. The gradient of an index would be rounded once for each row.
        passed = torch.arange(len(rows), device=rows.device)[:, None] < F.pad(grouping.ends, (1, 0))
        members = passed.to(rows.dtype).diff()
        projected = site.grouped_linear("experts_gate_up", rows, _transposed, grouping)
        projected = torch.addmm(projected, members, site.bias("experts_gate_up"))
        activated = swiglu(projected, gates, site.kernels, self.gating)
        output, bias = site.grouped_linear("experts_down", activated, _transposed, grouping), site.bias("experts_down")
        before = site.expert_tensor_rank * bias.shape[1]
        bias = F.pad(bias, (before, output.shape[1] - before - bias.shape[1]))
        return torch.addmm(output, members * gates[:, None].to(rows.dtype), bias)


def _transposed(stack: Tensor) -> Tensor:
    return stack.mT
