"""Make a router of transformers' take given experts. It still weighs them with its own code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode


class RouterOutput(NamedTuple):
    probabilities: torch.Tensor  # [tokens, experts]
    preferred: torch.Tensor  # [tokens, per token], what the router would have chosen


@contextmanager
def following_routing(mlp: Any, given: torch.Tensor | None) -> Iterator[list[RouterOutput]]:
    """`given` may be for only the first tokens. The list gets an entry when `mlp` runs."""
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    seen: list[RouterOutput] = []

    def keep(module: Any, args: Any, output: Any) -> None:
        logits = torch.nn.functional.linear(
            args[0].flatten(0, -2), router.weight.to(args[0]), getattr(router, "bias", None)
        )
        scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(1)
        seen.append(RouterOutput(scores / scores.sum(1, keepdim=True), choice.preferred))

    with _GivenChoice(len(router.weight), given) as choice, mlp.register_forward_hook(keep):
        yield seen


class _GivenChoice(TorchFunctionMode):
    """Steps in at the one `topk` that is over all experts."""

    def __init__(self, experts: int, given: torch.Tensor | None) -> None:
        super().__init__()
        self._experts, self._given = experts, given

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is not torch.topk or args[0].shape[1:] != (self._experts,):
            return result
        self.preferred = chosen = result.indices
        if self._given is not None:
            chosen = torch.cat([self._given.long(), chosen[len(self._given) :]])
        return args[0].gather(1, chosen), chosen
