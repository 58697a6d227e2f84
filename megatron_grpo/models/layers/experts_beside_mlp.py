"""Gemma 4's mixture of experts. A dense MLP runs beside it, and each has its own norms before and after."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from megatron_grpo.kernels.layers.functions import Grouping, swiglu
from megatron_grpo.models.layers.block import KeptBytes, Sizing
from megatron_grpo.models.layers.experts import Experts
from megatron_grpo.models.layers.mlp import Mlp
from megatron_grpo.models.layers.site import Norm, Routing, Site, Tensor, as_stored
from megatron_grpo.models.weights import Role, Table, TensorSection, Weight, vector

_NORMS = 5


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlp(Experts):
    shared: Mlp
    norm: Norm
    prefix: ClassVar[str] = "experts"

    def table(self, hidden: int) -> Table:
        def norm(module: str, name: str) -> Table:
            return vector(module, Role.WHOLE, name, hidden)

        return (
            norm("before_router", "router.scale")
            | self.router.table(hidden)
            | vector("gate_scales", Role.WHOLE, "router.per_expert_scale", self.count)
            | norm("before_experts", "pre_feedforward_layernorm_2.weight")
            | self._routed_table(hidden)
            | norm("after_experts", "post_feedforward_layernorm_2.weight")
            | norm("before_shared", "pre_feedforward_layernorm.weight")
            | self.shared.table(hidden)
            | norm("after_shared", "post_feedforward_layernorm_1.weight")
        )

    def forward(self, hidden: Tensor, site: Site) -> Tensor:
        norm, routing = partial(site.norm, norm=self.norm), self._route(hidden, site)
        mixed = norm("after_experts", site.dispatch(norm("before_experts", hidden), routing, partial(self._run, site)))
        return mixed + norm("after_shared", self.shared.forward(norm("before_shared", hidden), site))

    @property
    def reads_norm(self) -> bool:
        return False

    def kept(self, sizing: Sizing) -> KeptBytes:
        always, recomputable, passing = super().kept(sizing)
        normed = sizing.hidden * (_NORMS * sizing.normed + sizing.element) / sizing.layout.tensor
        return KeptBytes(always + normed, recomputable, passing)

    def sizes(self) -> list[str]:
        return self.shared.sizes()

    def _route(self, hidden: Tensor, site: Site) -> Routing:
        routing = self.router.route(site.norm("before_router", hidden, self.norm) * hidden.shape[1] ** -0.5, site)
        scales = site.weight("gate_scales").float().expand_as(routing.probabilities)
        return routing._replace(gates=routing.gates * scales.gather(1, routing.chosen))

    def _routed_table(self, hidden: int) -> Table:
        """The hub stores them as stacks of [experts, outputs, inputs]."""
        name, shape = f"{self.prefix}.gate_up_proj", (self.count, 2 * self.width, hidden)
        halves = tuple(TensorSection(name, shape, start, self.width) for start in (0, self.width))
        down = TensorSection(f"{self.prefix}.down_proj", (self.count, hidden, self.width), 0, self.width)
        return {
            "experts_gate_up.weight": Weight(Role.EXPERT, halves, dim=1, stacked=True),
            "experts_down.weight": Weight(Role.EXPERT, (down,), dim=2, stacked=True),
        }

    def _run(self, site: Site, rows: Tensor, gates: Tensor, grouping: Grouping) -> Tensor:
        projected = site.grouped_linear("experts_gate_up", rows, as_stored, grouping)
        activated = swiglu(projected, gates, site.kernels, self.shared.gating)
        return site.grouped_linear("experts_down", activated, as_stored, grouping)
