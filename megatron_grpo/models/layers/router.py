"""Choose each token's experts, and weigh them."""

from dataclasses import dataclass

import torch

from megatron_grpo.models.layers.site import Routing, Site, Tensor
from megatron_grpo.models.weights import Role, Shape, Table, linear

_TINY = 1e-20  # as in transformers; a replayed choice may have scores of 0


@dataclass(frozen=True)
class Router:
    count: int
    per_token: int
    renormalize: bool  # the chosen experts' scores are scaled to sum to 1
    name: str = "mlp.gate"
    bias: bool = False
    # DeepSeek's way: scores are sigmoids, and a stored correction moves the choice but not the gates.
    sigmoid: bool = False
    groups: int = 1
    groups_per_token: int = 1
    gate_scale: float = 1.0

    def table(self, hidden: int) -> Table:
        return linear("router", Role.WHOLE, {self.name: self.count}, hidden, self.bias)

    @property
    def constants(self) -> dict[str, Shape]:
        return {self._correction: (self.count,)} if self.sigmoid else {}

    def route(self, hidden: Tensor, site: Site) -> Routing:
        logits = site.float32_linear("router", hidden)
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(1)
        merits = scores.detach() + site.constant(self._correction) if self.sigmoid else scores.detach()
        chosen = site.replay_or_record(self._within_best_groups(merits).topk(self.per_token, 1).indices)
        gates = scores.gather(1, chosen)
        gates = _shares(gates) if self.renormalize else gates
        return Routing(_shares(scores) if self.sigmoid else scores, chosen, gates * self.gate_scale)

    def _within_best_groups(self, merits: Tensor) -> Tensor:
        """Mask the experts outside each token's best groups. A group is as good as its two best experts."""
        if self.groups_per_token == self.groups:
            return merits
        grouped = merits.unflatten(1, (self.groups, -1))
        best = grouped.topk(2, 2).values.sum(2).topk(self.groups_per_token, 1).indices
        penalties = torch.full_like(grouped[..., 0], -torch.inf).scatter_(1, best, 0.0)
        return (grouped + penalties[..., None]).flatten(1)

    @property
    def _correction(self) -> str:
        return f"{self.name}.e_score_correction_bias"


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + _TINY)
