"""A decoder layer: a few blocks, each of which reads the hidden state, as a rule through a norm, and adds to it."""

from dataclasses import dataclass
from functools import cached_property

from megatron_grpo.models.layers.block import Block, Mixer
from megatron_grpo.models.layers.experts import Experts
from megatron_grpo.models.layers.per_layer import PerLayerEmbedding, PerLayerMlp
from megatron_grpo.models.layers.site import HandedKey, Norm, ResidualStream, Site
from megatron_grpo.models.weights import Role, Shape, Table, vector

_NORMS = {"before_mixer": "input_layernorm", "before_mlp": "post_attention_layernorm"}
_SANDWICH_NORMS = {
    "before_mixer": "input_layernorm",
    "after_mixer": "post_attention_layernorm",
    "before_mlp": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
    "after_per_layer": "post_per_layer_input_norm",
}
_SCALAR = "layer_scalar"


@dataclass(frozen=True)
class Layer:
    hidden_size: int
    norm: Norm
    mixer: Mixer
    mlp: Block
    sandwich: bool = False  # a block's output is normed too
    residual_multiplier: float = 1.0  # of what a block adds
    scaled: bool = False  # a stored number multiplies its output
    per_layer: PerLayerMlp | None = None
    embedding: PerLayerEmbedding | None = None  # in the first layer, whose input is the tokens' embeddings

    @cached_property
    def blocks(self) -> dict[str, Block]:
        blocks: dict[str, Block] = {"mixer": self.mixer, "mlp": self.mlp}
        return blocks | {"per_layer": self.per_layer} if self.per_layer else blocks

    @property
    def experts(self) -> Experts | None:
        return self.mlp if isinstance(self.mlp, Experts) else None

    @cached_property
    def table(self) -> Table:
        """Its weights in the order of use, which an overlapped gather of the weights follows."""
        norms = _SANDWICH_NORMS if self.sandwich else _NORMS

        def norm(module: str) -> Table:
            return vector(module, Role.WHOLE, f"{norms[module]}.weight", self.hidden_size) if module in norms else {}

        table = self.embedding.table(self.hidden_size) if self.embedding else {}
        for name, block in self.blocks.items():
            table |= norm(f"before_{name}") if block.reads_norm else {}
            table |= block.table(self.hidden_size) | norm(f"after_{name}")
        return table

    @cached_property
    def mlp_table(self) -> Table:
        return self.mlp.table(self.hidden_size)

    @property
    def constants(self) -> dict[str, Shape]:
        return self.mixer.constants | self.mlp.constants | ({_SCALAR: (1,)} if self.scaled else {})

    @cached_property
    def products(self) -> float:
        products = sum(block.products(self.hidden_size) for block in self.blocks.values())
        return products + (self.embedding.layers * self.embedding.width * self.hidden_size if self.embedding else 0)

    def taken(self, index: int) -> list[HandedKey]:
        """Return what it needs from earlier layers, beside the residual stream, if it is the layer of this index."""
        borrowed = [self.mixer.attention] if self.mixer.attention and not self.mixer.cached else []
        return [*borrowed, *([index] if self.per_layer and not self.embedding else [])]

    @property
    def given(self) -> list[HandedKey]:
        """What it hands on to later layers."""
        lent = [self.mixer.attention] if self.mixer.attention and self.mixer.lends else []
        return [*lent, *(range(1, self.embedding.layers) if self.embedding else [])]

    def forward(self, stream: ResidualStream, site: Site) -> ResidualStream:
        return self.finish(self.mix(stream, site), site)

    def mix(self, stream: ResidualStream, site: Site) -> ResidualStream:
        """Run the layer up to and with its mixer."""
        if self.embedding:
            site.handed.update(enumerate(self.embedding.forward(stream.total(), site)))
        return self._add("mixer", stream, site)

    def finish(self, stream: ResidualStream, site: Site) -> ResidualStream:
        """Run the rest, in which no row meets another. So the rows may come in tiles."""
        stream = self._add("mlp", stream, site)
        stream = self._add("per_layer", stream, site) if self.per_layer else stream
        return ResidualStream(stream.total() * site.constant(_SCALAR)[0]) if self.scaled else stream

    def _add(self, name: str, stream: ResidualStream, site: Site) -> ResidualStream:
        block = self.blocks[name]
        if block.reads_norm:
            hidden, read = site.add_norm(f"before_{name}", stream, self.norm)
        else:
            hidden = read = stream.total()
        added = block.forward(read, site)
        if self.sandwich:
            added = site.norm(f"after_{name}", added, self.norm)
        if self.residual_multiplier != 1:
            added = added * self.residual_multiplier
        return ResidualStream(hidden, added)
