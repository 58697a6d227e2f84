"""What every kind of half layer tells of itself, be it one that mixes tokens or an MLP."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from megatron_grpo.models.layers.site import AttentionSpec, Site, Tensor
from megatron_grpo.models.weights import Role, Shape, Table
from megatron_grpo.parallel.layout import Layout


class Sizing(NamedTuple):
    hidden: int
    layout: Layout
    element: int  # bytes
    normed: int  # bytes that a norm keeps for each element
    adapted: bool  # a product then has an adapter's beside it, and their sum


class KeptBytes(NamedTuple):
    """Bytes for each token that a rank keeps for backward, apart from the block's input."""

    always: float
    recomputable: float = 0.0
    passing: float = 0.0  # the most that a pass takes for a moment beyond those, mostly for their gradients

    @property
    def total(self) -> float:
        return self.always + self.recomputable


class Block(ABC):
    @abstractmethod
    def table(self, hidden: int) -> Table:
        """Return its weights. Their Hugging Face names are those within a layer."""

    @abstractmethod
    def forward(self, hidden: Tensor, site: Site) -> Tensor:
        """Map [rows, hidden] to the same shape."""

    @abstractmethod
    def kept(self, sizing: Sizing) -> KeptBytes: ...

    @abstractmethod
    def sizes(self) -> list[str]:
        """Describe the sizes that decide which TP sizes fit, for error messages."""

    def fits(self, tensor: int, context: int) -> bool:
        """Whether these TP and CP sizes work, given that TP splits its weights evenly."""
        return True

    def products(self, hidden: int) -> float:
        """Multiply-adds for each token, whatever its context."""
        matrices = (weight for weight in self.table(hidden).values() if len(weight.sections[0].shape) > 1)
        return sum(weight.size for weight in matrices if weight.role is not Role.EXPERT)

    @property
    def constants(self) -> dict[str, Shape]:
        """Float32 tensors that it reads and that are never trained."""
        return {}

    @property
    def reads_norm(self) -> bool:
        """Whether the layer norms its input for it."""
        return True

    @property
    def sole_reader(self) -> str | None:
        """The column layer that alone reads its input, if one does. The norm before it can then be fused into that."""
        return None


class Mixer(Block):
    """A block through which a token learns of earlier ones. It attends, or it recurs."""

    heads: int

    @property
    def attention(self) -> AttentionSpec | None:
        return None

    @property
    def cached(self) -> AttentionSpec | None:
        """Its `attention`, unless the keys and values are an earlier layer's."""
        return self.attention

    @property
    def lends(self) -> bool:
        """Whether later layers attend to its keys and values."""
        return False

    @property
    def pair_products(self) -> int:
        """Multiply-adds for each pair of tokens that attend."""
        return 0

    @property
    def state_size(self) -> int:
        """The float32 numbers that it remembers of a sequence, whatever its length."""
        return 0

    def served_cache(self, tensor: int) -> int:
        """The numbers that each GPU of a vLLM server keeps of a token."""
        return 2 * max(self.cached.kv_heads // tensor, 1) * self.cached.dim if self.cached else 0
