"""Round to bfloat16 without losing small changes."""

import zlib

import torch

from megatron_grpo.sync.buckets import Bucket

_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B)  # odd, and of well-mixed bits


def block_elements(device: torch.device) -> int:
    """How many to round at a time. A CPU wants them in its cache, and a GPU wants few launches."""
    return 1 << (19 if device.type == "cpu" else 24)


def round_stochastically(exact: torch.Tensor, seed: str, first: int = 0) -> torch.Tensor:
    """Each float32 goes to one of its two neighbours in bfloat16, with the odds that make it right on average.

    The draw is a hash of the seed and the element's index, counted from `first`. So it is the same on any device, in
    blocks of any size, and at every sync.
    """
    draw = torch.arange(exact.numel(), dtype=torch.int32, device=exact.device).view(exact.shape)
    draw += (zlib.crc32(seed.encode()) + first) % 2**32 - 2**31
    for multiplier in _MULTIPLIERS:
        draw *= multiplier
        draw ^= draw >> 15
    bits = draw.bitwise_and_(0xFFFF).add_(exact.view(torch.int32)).bitwise_and_(-0x10000)
    return torch.where(exact.isnan(), exact, bits.view(torch.float32)).bfloat16()


def narrowed(bucket: Bucket) -> Bucket:
    """Round a float32 bucket to bfloat16, stochastically."""
    narrow = Bucket.empty(bucket.shapes, torch.bfloat16, bucket.data.device)
    for (name, exact), target in zip(bucket.tensors().items(), narrow.tensors().values(), strict=True):
        for first in range(0, exact.numel(), size := block_elements(exact.device)):
            block = slice(first, first + size)
            target.view(-1)[block] = round_stochastically(exact.view(-1)[block], name, first)
    return narrow
