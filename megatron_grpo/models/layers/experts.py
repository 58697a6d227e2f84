"""A mixture of experts whose number of operators does not depend on its number of experts."""

from dataclasses import dataclass
from functools import partial

from megatron_grpo.kernels.layers.functions import Grouping, swiglu
from megatron_grpo.models.layers.block import Block, Kept, Sizing
from megatron_grpo.models.layers.mlp import Mlp
from megatron_grpo.models.layers.router import Router
from megatron_grpo.models.layers.site import Site, Tensor
from megatron_grpo.models.weights import Role, Run, Shape, Table, Weight, linear


@dataclass(frozen=True)
class Experts(Block):
    router: Router
    width: int
    shared: Mlp | None = None  # an expert that every token goes through
    shared_gate: str | None = None  # the name of a projection whose sigmoid scales that expert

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

        def runs(shape: Shape, *projections: str) -> tuple[Run, ...]:
            return tuple(
                Run(f"mlp.experts.{expert}.{projection}.weight", shape, 0, self.width, expert)
                for expert in range(self.count)
                for projection in projections
            )

        return {
            "experts_gate_up.weight": Weight(Role.EXPERT, runs((self.width, hidden), "gate_proj", "up_proj")),
            "experts_down.weight": Weight(Role.EXPERT, runs((hidden, self.width), "down_proj"), dim=1),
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

    def kept(self, sizing: Sizing) -> Kept:
        layout = sizing.layout
        rows = self.router.per_token * layout.expert_tensor / layout.tensor  # for each token, if evenly spread
        routed = sizing.element * rows * (sizing.hidden + 3 * self.width / layout.expert_tensor)
        shared = self.shared.kept(sizing).recomputable if self.shared else 0
        gated = sizing.element * sizing.hidden if self.shared_gate else 0
        return Kept((4 * self.count + gated) / layout.tensor, routed + shared)

    def sizes(self) -> list[str]:
        return [f"a shared expert of width {self.shared.width}"] if self.shared else []
