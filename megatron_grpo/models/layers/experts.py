"""A mixture of experts whose number of operators does not depend on its number of experts."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F

from megatron_grpo.kernels.layers.elementwise import SWIGLU, Gating
from megatron_grpo.kernels.layers.functions import Grouping, swiglu
from megatron_grpo.models.layers.block import Block, KeptBytes, Sizing
from megatron_grpo.models.layers.mlp import Mlp
from megatron_grpo.models.layers.router import Router
from megatron_grpo.models.layers.site import Site, Tensor
from megatron_grpo.models.weights import Role, Shape, Table, TensorSection, Weight, linear


@dataclass(frozen=True)
class Experts(Block):
    router: Router
    width: int
    shared: Mlp | None = None  # an expert that every token goes through
    shared_gate: str | None = None  # the name of a projection whose sigmoid scales that expert
    prefix: ClassVar[str] = "mlp.experts"
    is_stored_inputs_first: ClassVar[bool] = False  # transformers holds the experts as [experts, inputs, outputs]

    @property
    def count(self) -> int:
        return self.router.count

    def table(self, hidden: int) -> Table:
        table = self.router.table(hidden) | self._routed_table(hidden)
        if self.shared:
            table |= self.shared.table(hidden)
        if self.shared_gate:
            table |= linear("shared_gate", Role.WHOLE, {self.shared_gate: 1}, hidden)
        return table

    def forward(self, hidden: Tensor, site: Site) -> Tensor:
        mixed = site.dispatch(hidden, self.router.route(hidden, site), partial(self._run, site))
        if not self.shared:
            return mixed
        shared = self.shared.forward(hidden, site)
        return mixed + (shared * site.linear("shared_gate", hidden).sigmoid() if self.shared_gate else shared)

    def _routed_table(self, hidden: int) -> Table:
        """Return the routed experts' weights. A rank's experts lie side by side, as in one wide MLP."""

        def sections(shape: Shape, *projections: str) -> tuple[TensorSection, ...]:
            return tuple(
                TensorSection(f"{self.prefix}.{expert}.{projection}.weight", shape, 0, self.width, expert)
                for expert in range(self.count)
                for projection in projections
            )

        return {
            "experts_gate_up.weight": Weight(Role.EXPERT, sections((self.width, hidden), "gate_proj", "up_proj")),
            "experts_down.weight": Weight(Role.EXPERT, sections((hidden, self.width), "down_proj"), dim=1),
        }

    def _run(self, site: Site, rows: Tensor, gates: Tensor, grouping: Grouping) -> Tensor:
        """Run the experts. Gates scale the activations and not the outputs, which backward then need not keep."""
        held = (len(grouping.ends), -1)
        projected = site.grouped_linear("experts_gate_up", rows, lambda wide: wide.unflatten(0, held), grouping)
        rows = swiglu(projected, gates, site.kernels)
        return site.grouped_linear("experts_down", rows, lambda wide: wide.unflatten(1, held).transpose(0, 1), grouping)

    def products(self, hidden: int) -> float:
        return super().products(hidden) + 3 * self.router.per_token * self.width * hidden

    @property
    def constants(self) -> dict[str, Shape]:
        return self.router.constants

    def kept(self, sizing: Sizing) -> KeptBytes:
        layout = sizing.layout
        rows = self.router.per_token * layout.expert_tensor / layout.tensor  # for each token, if evenly spread
        routed = sizing.element * rows * (sizing.hidden + 3 * self.width / layout.expert_tensor)
        shared = self.shared.kept(sizing) if self.shared else KeptBytes(0)
        # The experts' outputs, or their inputs' gradients. EP also holds them in the order in which they travel.
        copies = 1 + 2 * sizing.adapted + 2 * (layout.expert > 1)
        passing = sizing.element * rows * max(copies * sizing.hidden, 2 * self.width / layout.expert_tensor)
        gated = sizing.element * sizing.hidden if self.shared_gate else 0
        return KeptBytes(
            (4 * self.count + gated) / layout.tensor, routed + shared.recomputable, max(passing, shared.passing)
        )

    def sizes(self) -> list[str]:
        return [f"a shared expert of width {self.shared.width}"] if self.shared else []


@dataclass(frozen=True)
class StackedExperts(Experts):
    gating: Gating = SWIGLU
    is_stored_inputs_first: ClassVar[bool] = True

    def _routed_table(self, hidden: int) -> Table:
        def stack(name: str, *sizes: int, dim: int) -> Weight:
            shape = (self.count, *sizes)
            return Weight(
                Role.EXPERT, (TensorSection(f"{self.prefix}.{name}", shape, 0, shape[dim]),), dim, stacked=True
            )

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
