"""Qwen3.5's gated delta net: a short convolution, and then a recurrence whose state is a matrix for each head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from megatron_grpo.kernels.delta.net import DeltaInputs, DeltaState
from megatron_grpo.models.layers.block import KeptBytes, Mixer, Sizing
from megatron_grpo.models.layers.site import Norm, Site, Tensor
from megatron_grpo.models.weights import Role, Table, Weight, cut, linear, vector


@dataclass(frozen=True)
class DeltaNet(Mixer):
    heads: int  # of queries and keys
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm: Norm

    def table(self, hidden: int) -> Table:
        keys, values = self.heads * self.key_dim, self.value_heads * self.value_dim
        inputs = cut("linear_attn.in_proj_qkv.weight", (keys, keys, values), hidden)
        for letter, width in (("z", values), ("b", self.value_heads), ("a", self.value_heads)):
            inputs += cut(f"linear_attn.in_proj_{letter}.weight", [width], hidden)
        return {
            "inputs.weight": Weight(Role.COLUMN, inputs),
            "taps.weight": Weight(Role.BY_HEAD, cut("linear_attn.conv1d.weight", (keys, keys, values), 1, self.taps)),
            **vector("log_rate", Role.BY_HEAD, "linear_attn.A_log", self.value_heads),
            **vector("step_offset", Role.BY_HEAD, "linear_attn.dt_bias", self.value_heads),
            **vector("head_norm", Role.EVERY_HEAD, "linear_attn.norm.weight", self.value_dim),
            **linear("output", Role.ROW, {"linear_attn.out_proj": hidden}, values),
        }

    def forward(self, hidden: Tensor, site: Site) -> Tensor:
        heads, value_heads = self.heads // site.tensor_size, self.value_heads // site.tensor_size
        widths = [heads * self.key_dim, heads * self.key_dim, value_heads * self.value_dim]

        def by_head(channels: Tensor) -> Tensor:
            """Group the channels by key head: its query, its key and its values."""
            return torch.cat([part.unflatten(1, (heads, -1)) for part in channels.split(widths, 1)], 2)

        inputs, gate, strength, step = site.linear("inputs", hidden).split(
            [sum(widths), widths[2], *[value_heads] * 2], 1
        )
        log_decay = -site.weight("log_rate").float().exp() * F.softplus(step.float() + site.weight("step_offset"))
        taps = by_head(site.weight("taps").squeeze(1).T).permute(1, 2, 0)
        log_decay, strength = (each.unflatten(1, (heads, -1)) for each in (log_decay, strength.float().sigmoid()))
        read = site.run_delta_net(DeltaInputs(by_head(inputs), taps, log_decay, strength, self.key_dim))
        # As a view, the gate would keep all the projections until backward.
        return site.linear("output", site.norm("head_norm", read, self.norm).flatten(1) * F.silu(gate.contiguous()))

    def empty_state(self, dtype: torch.dtype, device: torch.device) -> DeltaState:
        """Return the state of one sequence before its first token."""
        inputs = torch.zeros(1, self.taps - 1, self.heads, self._channels // self.heads, dtype=dtype, device=device)
        matrices = inputs.new_zeros(1, self.value_heads, self.key_dim, self.value_dim, dtype=torch.float32)
        return DeltaState(inputs, matrices)

    def products(self, hidden: int) -> float:
        return super().products(hidden) + 3 * self.value_heads * self.key_dim * self.value_dim  # recall, write, read

    @property
    def state_size(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self._channels

    @property
    def sole_reader(self) -> str:
        return "inputs"

    @property
    def _channels(self) -> int:
        return 2 * self.heads * self.key_dim + self.value_heads * self.value_dim

    def kept(self, sizing: Sizing) -> KeptBytes:
        values = self.value_heads * self.value_dim
        always = sizing.element * (2 * self._channels + 4 * values) + sizing.normed * values
        passing = 60 * values  # measured in the plain torch scan, with heads of 128
        return KeptBytes(always / sizing.layout.tensor, 0, passing / sizing.layout.tensor)

    def sizes(self) -> list[str]:
        return [f"{self.heads} delta-net key heads"]

    def fits(self, tensor: int, context: int) -> bool:
        """CP splits the heads too, as a recurrence needs all of a row's tokens."""
        return self.heads % (tensor * context) == 0
