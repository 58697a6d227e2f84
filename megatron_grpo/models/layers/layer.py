"""A decoder layer: two blocks, each of which reads the normed hidden state and adds to it."""

from dataclasses import dataclass
from functools import cached_property

from megatron_grpo.models.layers.block import Block, Mixer
from megatron_grpo.models.layers.experts import Experts
from megatron_grpo.models.layers.site import Norm, ResidualStream, Site
from megatron_grpo.models.weights import Role, Shape, Table, vector

_NORMS = {"before_mixer": "input_layernorm", "before_mlp": "post_attention_layernorm"}
_SANDWICH_NORMS = {
    "before_mixer": "input_layernorm",
    "after_mixer": "post_attention_layernorm",
    "before_mlp": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class Layer:
    hidden_size: int
    norm: Norm
    mixer: Mixer
    mlp: Block
    sandwich: bool = False  # a block's output is normed too
    residual_multiplier: float = 1.0  # of what a block adds

    @cached_property
    def blocks(self) -> dict[str, Block]:
        return {"mixer": self.mixer, "mlp": self.mlp}

    @property
    def experts(self) -> Experts | None:
        return self.mlp if isinstance(self.mlp, Experts) else None

    @cached_property
    def table(self) -> Table:
        """Its weights in the order of use, which an overlapped gather of the weights follows."""
        norms = _SANDWICH_NORMS if self.sandwich else _NORMS

        def norm(module: str) -> Table:
            return vector(module, Role.WHOLE, f"{norms[module]}.weight", self.hidden_size) if module in norms else {}

        table: Table = {}
        for name, block in self.blocks.items():
            table |= norm(f"before_{name}") | block.table(self.hidden_size) | norm(f"after_{name}")
        return table

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {section.name: section.shape for weight in self.table.values() for section in weight.sections}

    @property
    def constants(self) -> dict[str, Shape]:
        return self.mixer.constants | self.mlp.constants

    @cached_property
    def products(self) -> float:
        return sum(block.products(self.hidden_size) for block in self.blocks.values())

    def forward(self, stream: ResidualStream, site: Site) -> ResidualStream:
        for name, block in self.blocks.items():
            hidden, normed = site.add_norm(f"before_{name}", stream, self.norm)
            added = block.forward(normed, site)
            if self.sandwich:
                added = site.norm(f"after_{name}", added, self.norm)
            if self.residual_multiplier != 1:
                added = added * self.residual_multiplier
            stream = ResidualStream(hidden, added)
        return stream
