"""The form in which weights leave the trainer: flat buckets of whole tensors with Hugging Face names."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from megatron_grpo.errors import RunError

Shapes = Mapping[str, tuple[int, ...]]
# What a stream holds: the model as it computes, or with LoRA one of that model's two parts.
Form = Literal["merged", "base", "adapter"]


@dataclass(frozen=True)
class Bucket:
    shapes: Shapes  # in the order in which the tensors lie in `data`
    data: torch.Tensor  # flat; the receiver may keep it

    @classmethod
    def empty(cls, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> "Bucket":
        return cls(shapes, torch.empty(sum(map(math.prod, shapes.values())), dtype=dtype, device=device))

    def to(self, device: torch.device) -> "Bucket":
        return Bucket(self.shapes, self.data.to(device))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return each tensor as a view into `data`."""
        parts = self.data.split([math.prod(shape) for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}


class WholeWeights(NamedTuple):
    """The trainer's own tensors by its own names, which an engine on a rank with the whole model takes as they are."""

    trained: Mapping[str, torch.Tensor]
    frozen: Mapping[str, torch.Tensor]


def on_host(buckets: Iterable[Bucket]) -> dict[str, torch.Tensor]:
    """Collect a whole stream on the host, which suits only an adapter's."""
    return {name: tensor.cpu() for bucket in buckets for name, tensor in bucket.tensors().items()}


def send_shards(buckets: Iterator[Bucket]) -> None:
    """Run a stream on a rank that is not among its destinations. There it sends the rank's shards, and yields none."""
    for _ in buckets:
        raise AssertionError("a destination must receive its buckets")


def plan_buckets(shapes: Shapes, dtype: torch.dtype, bucket_bytes: int) -> list[Shapes]:
    """Cut the tensors, in order, into buckets of at most `bucket_bytes`. A larger tensor travels alone."""
    buckets: list[dict[str, tuple[int, ...]]] = []
    room = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * dtype.itemsize
        if size > room or not buckets:
            buckets.append({})
            room = bucket_bytes
        buckets[-1][name] = shape
        room -= size
    return list(buckets)


def fill_buckets(
    shapes: Shapes, read: Callable[[str], torch.Tensor], dtype: torch.dtype, device: torch.device, bucket_bytes: int
) -> Iterator[Bucket]:
    """Stream the tensors that `read` gives by name."""
    for share in plan_buckets(shapes, dtype, bucket_bytes):
        bucket = Bucket.empty(share, dtype, device)
        for name, tensor in bucket.tensors().items():
            tensor.copy_(read(name))
        yield bucket


def checked(buckets: Iterable[Bucket], expected: Shapes) -> Iterator[Bucket]:
    """Pass buckets on, and raise unless they hold each expected tensor exactly once."""
    missing = dict(expected)
    for bucket in buckets:
        _strike_off(bucket.shapes, missing, expected)
        yield bucket
    _require_none(missing)


def check_complete(sent: Iterable[Shapes], expected: Shapes) -> None:
    """Raise unless the buckets that were sent held each expected tensor exactly once."""
    missing = dict(expected)
    for shapes in sent:
        _strike_off(shapes, missing, expected)
    _require_none(missing)


def _strike_off(shapes: Shapes, missing: dict[str, tuple[int, ...]], expected: Shapes) -> None:
    for name, shape in shapes.items():
        if name not in missing:
            raise RunError(f"the weight stream holds {name} {'twice' if name in expected else 'unexpectedly'}")
        if shape != missing.pop(name):
            raise RunError(f"the weight stream holds {name} with shape {shape}, not {expected[name]}")


def _require_none(missing: Shapes) -> None:
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise RunError(f"the weight stream ended without {next(iter(missing))}{more}")
