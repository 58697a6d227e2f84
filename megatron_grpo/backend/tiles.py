"""Run a step that treats each row alone in tiles of rows, so that its activations do not grow with their number."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_grpo.kernels.layers.accumulation import gradient_buffer


def count_tiles(tokens: int, tile_tokens: int, device: torch.device) -> int:
    """Return the tiles of a micro-batch of which this rank's TP group has `tokens`. Collective under EP.

    Ranks that exchange rows must take as many turns, so some may get empty tiles.
    """
    count, group = -(-tokens // tile_tokens), parallel_state.get_expert_model_parallel_group()
    if group.size() == 1:
        return count
    tensor = parallel_state.get_tensor_model_parallel_world_size()
    sharing = group.size() * parallel_state.get_expert_tensor_parallel_world_size()  # ranks with one set of experts
    if tensor % sharing == 0:
        return count
    if sharing % tensor:  # a TP group then ties two such sets together
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    dist.all_reduce(most := torch.full((), count, device=device), dist.ReduceOp.MAX, group)
    return int(most)


@dataclass(frozen=True)
class TiledStep:
    """Backward computes each tile again, so only the inputs are kept.

    An input may have a multiple of the first one's rows, as SP gathers them: a tile then takes its rows of each rank's.
    """

    function: Callable[..., torch.Tensor]  # from a tile's rows, and its part of each input, to a tensor like the first
    count: int
    module: torch.nn.Module  # has the parameters that it uses

    def __call__(self, *inputs: torch.Tensor, needs_value: bool = True) -> torch.Tensor:
        """Without `needs_value`, nothing is computed until backward, and the result serves only to start that."""
        return _Tiled.apply(self, needs_value, *inputs)

    def tiles(self, inputs: Sequence[torch.Tensor]) -> Iterator[tuple[slice, list[torch.Tensor]]]:
        """Yield each tile's rows and inputs. Tiles are of even size, as a short last one would make poor GEMMs."""
        total = len(inputs[0])
        for start, stop in pairwise(total * index // self.count for index in range(self.count + 1)):
            yield slice(start, stop), [_by_rank(each, total)[:, start:stop].flatten(0, 1) for each in inputs]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: TiledStep, needs_value: bool, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.step = step
        ctx.save_for_backward(*inputs)
        if not needs_value:
            return inputs[0].new_empty(()).expand_as(inputs[0])
        output = torch.empty_like(inputs[0])
        for rows, parts in step.tiles(inputs):
            output[rows] = step.function(rows, *parts)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        step, inputs = ctx.step, ctx.saved_tensors
        parameters = [each for each in step.module.parameters() if each.requires_grad]
        grads = [each.new_empty(each.shape) for each in inputs]
        for number, (rows, parts) in enumerate(step.tiles(inputs), 1):
            parts = [part.detach().requires_grad_() for part in parts]
            with torch.enable_grad():
                output = step.function(rows, *parts)
            if number < step.count:
                _backward_quietly(output, grad[rows], parts, parameters)
            else:
                torch.autograd.backward(output, grad[rows])
            for total, part in zip(grads, parts, strict=True):
                share = _by_rank(total, len(grad))[:, rows]
                share.copy_(part.grad.reshape(share.shape))
            del output, part
        return None, None, *grads


def _backward_quietly(
    output: torch.Tensor, grad: torch.Tensor, inputs: list[torch.Tensor], parameters: list[torch.Tensor]
) -> None:
    """Run backward without Megatron's hooks, which would tell an overlapped reduction that the gradients are whole."""
    grads = torch.autograd.grad(output, [*inputs, *parameters], grad, allow_unused=True)
    for each, its_grad in zip(inputs, grads, strict=False):
        each.grad = its_grad
    for parameter, its_grad in zip(parameters, grads[len(inputs) :], strict=True):
        if its_grad is not None and not vars(parameter)["grad_added_to_main_grad"]:
            gradient_buffer(parameter).add_(its_grad)


def _by_rank(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return tensor.unflatten(0, (-1, rows))
