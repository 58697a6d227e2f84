"""A gated MLP."""

from dataclasses import dataclass

from megatron_grpo.kernels.layers.elementwise import SWIGLU, Gating
from megatron_grpo.kernels.layers.functions import swiglu
from megatron_grpo.models.layers.block import Block, KeptBytes, Sizing
from megatron_grpo.models.layers.site import Site, Tensor
from megatron_grpo.models.weights import Role, Table, Weight, cut, linear


@dataclass(frozen=True)
class Mlp(Block):
    width: int
    bias: bool = False
    gating: Gating = SWIGLU
    prefix: str = "mlp"
    fused: str | None = None  # the name of one projection that holds the gate's and then the up one, with no bias
    down: str = "down_proj"

    def table(self, hidden: int) -> Table:
        widths = dict.fromkeys((f"{self.prefix}.gate_proj", f"{self.prefix}.up_proj"), self.width)
        table = linear("gate_up", Role.COLUMN, widths, hidden, self.bias)
        if self.fused:
            sections = cut(f"{self.prefix}.{self.fused}.weight", widths.values(), hidden)
            table = {"gate_up.weight": Weight(Role.COLUMN, sections)}
        return table | linear("down", Role.ROW, {f"{self.prefix}.{self.down}": hidden}, self.width, self.bias)

    def forward(self, hidden: Tensor, site: Site) -> Tensor:
        def compute(hidden: Tensor) -> Tensor:
            return site.linear("down", swiglu(site.linear("gate_up", hidden), None, site.kernels, self.gating))

        return site.recomputable(compute, hidden)

    @property
    def sole_reader(self) -> str:
        return "gate_up"

    def kept(self, sizing: Sizing) -> KeptBytes:
        width = sizing.element * self.width / sizing.layout.tensor
        return KeptBytes(0, 3 * width, 2 * width)

    def sizes(self) -> list[str]:
        return [f"an MLP width of {self.width}"]
