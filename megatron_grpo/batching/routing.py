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
        self._known = dict.fromkeys(self._choices, len(predictions))  # how many of a layer's rows it has
        self._overruled: dict[int, torch.Tensor] = {}

    def replay_or_record(self, layer: int, chosen: torch.Tensor, tile: slice = slice(None)) -> torch.Tensor:
        """`chosen` is for the rows in `tile`. A pass gives a layer's tiles in order."""
        start, stop, _ = tile.indices(len(self._predictions))
        if layer not in self._choices:
            shape = len(self._predictions), chosen.shape[1]
            self._choices[layer] = torch.empty(shape, dtype=torch.int16, pin_memory=chosen.is_cuda)
        if stop > self._known.get(layer, 0):
            self._choices[layer][tile].copy_(chosen.short(), non_blocking=True)
            self._known[layer] = stop
            return chosen
        replayed = upload(self._choices[layer][tile], chosen.device).long()
        overruled = (chosen[:, :, None] != replayed[:, None]).all(2).sum(1)
        count = (overruled * upload(self._predictions[tile], chosen.device)).sum()
        self._overruled[layer] = count + self._overruled[layer] if start else count
        return replayed

    def overruled(self) -> torch.Tensor | int:
        """How many of the routers' own choices the latest pass set aside, counted once for each loss token."""
        return sum(self._overruled.values())
