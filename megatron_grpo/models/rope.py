"""Rotary position embeddings, with the frequencies that transformers computes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from megatron_grpo.errors import InputError
from megatron_grpo.kernels.layers.norms import Rotation

logger = logging.getLogger(__name__)

# `dynamic` changes with the longest sequence in a batch, so an update would depend on the batching.
ROPE_TYPES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of dimensions that it rotates
    attention_factor: float = 1.0  # scales those dimensions
    theta: float = 10_000.0
    stretched_to: int = 0  # the context that YaRN gives
    changes_after: int = 0  # the length beyond which longrope has other frequencies
    axes: tuple[int, ...] = ()  # in a multimodal rope, whether each frequency reads a token's time, row or column

    def __hash__(self) -> int:
        return hash(self.theta)  # each layer looks its rope up in every pass

    def rotation(self, positions: torch.Tensor) -> Rotation:
        """Return the cosines and sines of these positions. A pass takes them once, for all its layers.

        With `axes`, positions may be [tokens, 3]. Text has the same in all three, and needs only one.
        """
        positions = positions[:, None] if positions.ndim == 1 else positions[:, _on_device(self.axes, positions.device)]
        angles = positions.float() * _on_device(self.frequencies, positions.device)
        cos, sin, factor = angles.cos(), angles.sin(), self.attention_factor
        return Rotation(cos, sin) if factor == 1 else Rotation(cos * factor, sin * factor)


@cache  # a copy in each micro-batch could make the host wait
def _on_device(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64 if isinstance(values[0], int) else torch.float32, device=device)


def with_sections(rope: Rope, sections: Sequence[int], interleaved: bool) -> Rope:
    """Give time, rows and columns as many frequencies as `sections` says: in turns, or one stretch each."""
    count = len(rope.frequencies)
    if len(sections) != 3 or (not interleaved and sum(sections) != count):
        raise InputError(f"mrope_section must be three numbers that add up to {count}, not {list(sections)}")
    if interleaved:
        return replace(rope, axes=tuple(at % 3 if at < 3 * sections[at % 3] else 0 for at in range(count)))
    return replace(rope, axes=tuple(axis for axis, length in enumerate(sections) for _ in range(length)))


def read_rope(config: Any, head_dim: int, partial: bool = False, layer_type: str | None = None) -> Rope:
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in ROPE_TYPES:
        raise InputError(f"rope type {kind!r} is not supported; these are: {', '.join(ROPE_TYPES)}")
    share, theta = parameters.get("partial_rotary_factor", 1.0), parameters["rope_theta"]
    if share != 1.0 and not partial and kind != "proportional":  # that one gives the other pairs a frequency of 0
        raise InputError("partial_rotary_factor is not supported in this family")
    if kind == "default":
        dim = int(head_dim * share)
        exponents = torch.arange(0, dim, 2, dtype=torch.float32) / dim
        return Rope(tuple((1.0 / theta**exponents).tolist()), theta=theta)
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    original = parameters.get("original_max_position_embeddings")
    stretched_to = int((parameters["factor"] or 0) * original) if kind == "yarn" else 0
    return Rope(
        tuple(frequencies.tolist()), attention_factor, theta, stretched_to, original if kind == "longrope" else 0
    )


def check_rope_fields(fields: dict[str, Any], rope: Rope, path: Path) -> None:
    """config.json has an old and a new spelling for rope. Of a mixture, transformers drops one part without a word."""
    old, new = fields.get("rope_scaling") or {}, fields.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in new.values()):  # one block for each type of layer
        return
    block = old or new
    is_renamed = _kind(block) == "longrope" and block.get("type") in ("su", "yarn")  # as early Phi-3 configs called it
    is_renamed |= block.get("type") == "mrope"  # Qwen2.5-VL's, which is the default one in sections
    if block.get("type", _kind(block)) != _kind(block) and not is_renamed:
        raise InputError(f"{path}: rope has type {block['type']!r}, but rope_type {_kind(block)!r}; remove one")
    if old and new:
        lost = {key: value for key, value in new.items() if (old | {"rope_theta": rope.theta}).get(key) != value}
        if _kind(new) in ("default", _kind(old)):
            lost = {key: value for key, value in lost.items() if key not in ("type", "rope_type")}
        if lost:
            raise InputError(
                f"{path}: rope_scaling replaces all of rope_parameters, so transformers and vLLM would lose {lost}; "
                "move the fields of rope_scaling into rope_parameters"
            )
    if _kind(block) == "default" and block.get("factor") not in (None, 1):
        logger.warning("%s: rope's factor has no effect, as in transformers, without a rope_type such as yarn", path)
    if fields.get("rope_theta") not in (None, rope.theta):
        logger.warning("%s: rope_theta %s is overridden by the rope block's %s", path, fields["rope_theta"], rope.theta)
    if new and "rope_theta" not in fields | new | old:
        logger.warning("%s: rope_parameters has no rope_theta, so it is the default of %s", path, rope.theta)


def _kind(block: dict[str, Any]) -> str:
    return block.get("rope_type", block.get("type", "default"))
