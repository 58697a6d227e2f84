"""Router replay: the experts that a micro-batch's tokens must use, whatever the routers would now choose."""

import torch

from megatron_grpo.kernels.transfers import upload


class RoutingTape:
    """The choices for the tokens that this rank's routers see. Layers are numbered among those with experts.

    A layer that it does not have yet is recorded from the first pass. Between passes, the choices stay in host memory.
    """

    def __init__(self, predictions: torch.Tensor, given: torch.Tensor | None) -> None:
        """`predictions` counts the loss tokens that each token predicts. `given` is [tokens, layers, per token]."""
        self._predictions = predictions
        self._choices = {} if given is None else dict(enumerate(given.transpose(0, 1).contiguous()))
        self._overruled: dict[int, torch.Tensor] = {}

    def replay_or_record(self, layer: int, chosen: torch.Tensor) -> torch.Tensor:
        if layer not in self._choices:
            self._choices[layer] = chosen.short().to("cpu", non_blocking=True)
            return chosen
        replayed = upload(self._choices[layer], chosen.device).long()
        overruled = (chosen[:, :, None] != replayed[:, None]).all(2).sum(1)
        self._overruled[layer] = (overruled * upload(self._predictions, chosen.device)).sum()
        return replayed

    def overruled(self) -> torch.Tensor | int:
        """How many of the routers' own choices the latest pass set aside, counted once for each loss token."""
        return sum(self._overruled.values())
