"""Run a layer so that it keeps for backward only what `train.recompute` allows.

`module` is always the layer's `LayerModule`, which cannot be imported here.
"""

from typing import Any

import torch

from megatron_grpo.backend.forest import Forest
from megatron_grpo.backend.site import RankSite
from megatron_grpo.backend.tiles import TiledStep
from megatron_grpo.models.layers.site import HandedKey, ResidualStream

Handed = dict[HandedKey, torch.Tensor]


def run_layer(module: Any, stream: ResidualStream, forest: Forest) -> ResidualStream:
    if forest.recompute in ("none", "selective") or not torch.is_grad_enabled():
        stream = _forward(module, stream, forest, forest.handed)
    else:
        taken = (forest.handed[key] for key in module.layer.taken(module.index))
        total, *given = _Recomputed.apply(module, forest, stream.total(), *taken)
        forest.handed.update(zip(module.layer.given, given, strict=True))
        stream = ResidualStream(total)
    forest.host.settle()
    return stream


def _forward(
    module: Any, stream: ResidualStream, forest: Forest, handed: Handed, needs_value: bool = True
) -> ResidualStream:
    """Run the mixer on all rows, and the rest of the layer in tiles if there are many."""
    layer, site = module.layer, RankSite(module, forest, handed)
    stream = layer.mix(stream, site)
    keeps_all = forest.recompute == "none" and torch.is_grad_enabled()  # so tiles would save nothing
    if keeps_all or forest.tile_count == 1:
        return layer.finish(stream, site)
    keys = [module.index] if layer.per_layer else []

    def finish(rows: slice, hidden: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        tile_site = RankSite(module, forest, dict(zip(keys, inputs, strict=True)), rows)
        return layer.finish(ResidualStream(hidden), tile_site).total()

    stream = ResidualStream(stream.total())  # which frees the mixer's output
    step = TiledStep(finish, forest.tile_count, module)
    return ResidualStream(step(stream.settled, *(handed[key] for key in keys), needs_value=needs_value))


def _outputs(module: Any, forest: Forest, inputs: list[torch.Tensor], needs_value: bool) -> tuple[torch.Tensor, ...]:
    """Map a layer's input and what it takes from earlier layers, to its output and what it hands on."""
    handed = dict(zip(module.layer.taken(module.index), inputs[1:], strict=True))
    total = _forward(module, ResidualStream(inputs[0]), forest, handed, needs_value).total()
    return total, *(handed[key] for key in module.layer.given)


class _Recomputed(torch.autograd.Function):
    """A layer that keeps only its inputs. Under `offload`, the hidden state waits on the host."""

    @staticmethod
    def forward(ctx: Any, module: Any, forest: Forest, hidden: torch.Tensor, *taken: torch.Tensor) -> Any:
        ctx.module, ctx.forest, ctx.copies = module, forest, None
        if forest.recompute == "offload":
            ctx.copies = forest.host.store(hidden), forest.last_offloaded
            forest.last_offloaded = ctx.copies[0]
        ctx.save_for_backward(*(taken if ctx.copies else (hidden, *taken)))
        return _outputs(module, forest, [hidden, *taken], needs_value=True)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        inputs = [*([_fetch(ctx)] if ctx.copies else []), *ctx.saved_tensors]
        inputs = [each.detach().requires_grad_() for each in inputs]
        with torch.enable_grad():
            # Each tile runs forward in its own backward, so tiles cost no third pass.
            outputs = _outputs(ctx.module, ctx.forest, inputs, needs_value=False)
        torch.autograd.backward(outputs, grads)
        ctx.forest.host.settle()
        return None, None, *(each.grad for each in inputs)


def _fetch(ctx: Any) -> torch.Tensor:
    """Return a layer's input, and start to fetch that of the layer before, whose backward comes next."""
    (own, earlier), ctx.copies, ctx.forest.last_offloaded = ctx.copies, None, None
    hidden = own.fetch()
    if earlier:
        earlier.prefetch()
    return hidden
