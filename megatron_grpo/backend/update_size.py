"""Measure how far an optimizer step moves the weights, on a sample of them that does not depend on the layout."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import torch

from megatron_grpo.backend.policy import Policy
from megatron_grpo.backend.state import state_to_save

_STRIDE = 61  # a prime, so that the rows do not all have one place in their heads


class UpdateMeter:
    """It copies every 61st row of each Hugging Face tensor's master weights, and so suits any optimizer."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: float) -> float:
        """Step the policy. Returns the root mean square of the change in a trained weight. Collective."""
        before = [rows[starts] for rows, starts, _ in self._sample]
        self._policy.step(lr, gradient_norm)
        squares = torch.zeros((), dtype=torch.float64, device=self._policy.ranks.device)
        for copy, (rows, starts, scales) in zip(before, self._sample, strict=True):
            squares += copy.sub_(rows[starts]).square_().reshape(len(starts), -1).sum(1).double() @ scales
        return math.sqrt(self._policy.ranks.sum(squares).item() / sum(map(math.prod, self._policy.shapes.values())))

    @cached_property
    def _sample(self) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each buffer as if a row began at every element, where its sampled rows do, and what each stands for.

        Like rows of one buffer are read in one operator, as a layer may have hundreds of experts.
        """
        alike = defaultdict(list)
        for view, scale in self._own_rows():
            alike[view.untyped_storage().data_ptr(), view.shape[1:], view.stride()[1:]].append((view, scale))
        sample = []
        for (_, shape, strides), views in alike.items():
            starts = [view.storage_offset() + row * view.stride(0) for view, _ in views for row in range(len(view))]
            scales = torch.tensor([scale for view, scale in views for _ in range(len(view))], dtype=torch.float64)
            rows = views[0][0].as_strided((max(starts) + 1, *shape), (1, *strides), storage_offset=0)
            sample.append((rows, torch.tensor(starts, device=rows.device), scales.to(rows.device)))
        return sample

    def _own_rows(self) -> Iterator[tuple[torch.Tensor, float]]:
        """Views of the sampled rows that this rank updates, each with the number of rows that one stands for."""
        for part in state_to_save(self._policy, moments=False).parts:
            for name, offset, data in part.rectangles():
                dim = max(data.dim() - 2, 0)  # the rows of each of a stack of experts
                count = self._policy.shapes[name][dim]
                if (view := data.movedim(dim, 0)[-offset[dim] % _STRIDE :: _STRIDE]).numel():
                    yield view, count / math.ceil(count / _STRIDE)
