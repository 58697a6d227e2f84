"""A model's layers, forward only, on whole weights."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Protocol

import torch
import torch.nn.functional as F

from megatron_grpo.engines.embedded.linear import linear, packed
from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.kernels.layer_functions import Grouping
from megatron_grpo.kernels.products import product
from megatron_grpo.models import Architecture
from megatron_grpo.models.layers.site import Lookback, Routing, RunExperts, Site, Tensor, Unstack
from megatron_grpo.models.rope import Rope
from megatron_grpo.models.sharding import EMBEDDING, FINAL_NORM, HEAD, Piece, shard_of
from megatron_grpo.models.weights import Role
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.records import Choices


class Past(Protocol):
    """How the tokens of a forward pass meet the earlier ones of their sequences."""

    def attend(self, layer: int, lookback: Lookback, query: Tensor, entries: Tensor, sinks: Tensor | None) -> Tensor:
        """query [tokens, heads, dim] and entries [tokens, key or value, kv_heads, dim], both rotated."""

    def recur(self, layer: int, inputs: Tensor, taps: Tensor, decay: Tensor, strength: Tensor, key_dim: int) -> Tensor:
        """As `Site.recur`."""


class Decoder:
    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device, float32_logits: bool) -> None:
        self.model, self.dtype = model, dtype
        self.device = torch.empty(0, device=device).device  # with its index, for other threads
        self.kernels = choose_kernels("auto", device.type, dtype)
        self._widens_logits = float32_logits and dtype != torch.float32
        self.tensors: dict[str, Tensor] = {}  # the trainer's parameters, as a lone rank has them, and the constants
        in_layers = (f"layers.{index}.{key}" for index, layer in enumerate(model.layers) for key in layer.table)
        names = [EMBEDDING, *in_layers, FINAL_NORM]
        if not model.tied:
            names.append(HEAD)
        self._shards = {name: shard_of(name, model, Layout(), 0) for name in names}
        self._targets: dict[str, list[tuple[str, Piece]]] = defaultdict(list)
        for name, shard in self._shards.items():
            for piece in shard.pieces:
                self._targets[piece.name].append((name, piece))

    def load(self, stream: Iterable[Mapping[str, Tensor]]) -> None:
        """All tensors, by their Hugging Face names. The old ones go first, so that the model is never held twice."""
        self.tensors.clear()
        missing = {name: len(shard.pieces) for name, shard in self._shards.items()}
        for tensors in stream:
            for source, tensor in tensors.items():
                if source not in self._targets:
                    self.tensors[source] = tensor.to(self.device, torch.float32, copy=True)
                for name, piece in self._targets.get(source, ()):
                    if name not in self.tensors:
                        self.tensors[name] = torch.empty(self._shards[name].shape, dtype=self.dtype, device=self.device)
                    self.tensors[name][piece.in_parameter].copy_(tensor[piece.in_tensor])
                    missing[name] -= 1
                    if not missing[name]:
                        self._prepare(name)

    def _prepare(self, name: str) -> None:
        tensor = self.tensors[name]
        if name == HEAD or (name == EMBEDDING and self.model.tied):
            self.tensors[HEAD] = packed(tensor[: self.model.vocab_size])  # without its padding
        elif name != EMBEDDING and tensor.ndim == 2 and self._shards[name].role in (Role.COLUMN, Role.ROW):
            self.tensors[name] = packed(tensor)

    def hidden_states(self, tokens: Tensor, positions: Tensor, past: Past) -> tuple[Tensor, list[Tensor]]:
        """And the experts that each layer chose, if it has any."""
        hidden = self.model.scale_embeddings(self.tensors[EMBEDDING][tokens])
        site = _Site(self, positions, past)
        for index, layer in enumerate(self.model.layers):
            site.enter(index)
            hidden = layer.forward(hidden, site)
        return hidden, site.chosen

    def logits(self, hidden: Tensor) -> Tensor:
        hidden, head = self.model.final_norm(hidden, self.tensors[FINAL_NORM]), self.tensors[HEAD]
        hidden /= self.model.logit_divisor  # far fewer values than the logits
        if self._widens_logits:
            return product(hidden, head.T, hidden.new_empty(len(hidden), len(head), dtype=torch.float32))
        return linear(hidden, head)


class _Site(Site):
    """One serves all layers of a forward pass: `enter` says which runs next."""

    def __init__(self, decoder: Decoder, positions: Tensor, past: Past) -> None:
        self._decoder, self._tensors, self._past = decoder, decoder.tensors, past
        self.kernels = decoder.kernels
        self._turns = {rope: _turns(rope, positions) for rope in decoder.model.ropes}
        self.chosen: list[Tensor] = []

    def enter(self, index: int) -> None:
        self._index, self._prefix = index, f"layers.{index}."

    def weight(self, module: str) -> Tensor:
        return self._tensors[f"{self._prefix}{module}.weight"]

    def bias(self, module: str) -> Tensor:
        return self._tensors[f"{self._prefix}{module}.bias"]

    def constant(self, name: str) -> Tensor:
        return self._tensors[self._decoder.model.layer_prefix(self._index) + name]

    def linear(self, module: str, x: Tensor) -> Tensor:
        return linear(x, self.weight(module), self._tensors.get(f"{self._prefix}{module}.bias"))

    def float32_linear(self, module: str, x: Tensor) -> Tensor:
        bias = self._tensors.get(f"{self._prefix}{module}.bias")
        return F.linear(x.float(), self.weight(module).float(), None if bias is None else bias.float())

    def grouped_linear(self, module: str, rows: Tensor, unstack: Unstack, grouping: Grouping) -> Tensor:
        return self.kernels.grouped_product(rows, unstack(self.weight(module)).mT, grouping.ends)

    def attend(self, lookback: Lookback, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        return self.attend_joined(lookback, torch.cat([query, key, value], 1), lookback.kv_heads, sinks).reshape(
            query.shape
        )

    def attend_joined(self, lookback: Lookback, heads: Tensor, kv_heads: int, sinks: Tensor | None) -> Tensor:
        """In place, so that one operator turns queries and keys, and one copy stores keys and values."""
        queries = heads.shape[1] - 2 * kv_heads
        if lookback.rope:
            cos, sin = self._turns[lookback.rope]
            rotary = heads[:, : queries + kv_heads, : cos.shape[2]]
            torch.addcmul(rotary * cos, rotary.roll(cos.shape[2] // 2, 2), sin, out=rotary)
        return self._past.attend(
            self._index, lookback, heads[:, :queries], heads[:, queries:].unflatten(1, (2, -1)), sinks
        )

    def recur(self, inputs: Tensor, taps: Tensor, log_decay: Tensor, strength: Tensor, key_dim: int) -> Tensor:
        return self._past.recur(self._index, inputs, taps, log_decay, strength, key_dim)

    def dispatch(self, hidden: Tensor, routing: Routing, run: RunExperts) -> Tensor:
        self.chosen.append(routing.chosen)
        grouping = Grouping.of(routing.chosen, routing.probabilities.shape[1], self.kernels)
        return grouping.combine(run(grouping.permute(hidden), grouping.permute_gates(routing.gates), grouping))


def as_routing(chosen: list[Tensor]) -> Choices:
    return torch.stack(chosen, 1).sort().values.short().cpu().numpy()


def _turns(rope: Rope, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of a head's turning dimensions, and those of their partners."""
    angles = rope.angles(positions)[:, None]
    cos, sin = angles.cos() * rope.attention_factor, angles.sin() * rope.attention_factor
    return cos.repeat(1, 1, 2), torch.cat([-sin, sin], 2)
