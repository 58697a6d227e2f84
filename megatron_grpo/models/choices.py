"""The experts that a sampler chose, as text: base64 of a .npy array, which is how vLLM sends them."""

import base64
import io

import numpy as np

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.records import Choices


def routed_by_sampler(model: Architecture, router_replay: str | None) -> Architecture | None:
    """The model, if rollouts must carry the experts that the sampler chose in it."""
    return model if router_replay == "sampler" else None


def encode_choices(choices: Choices) -> str:
    np.save(file := io.BytesIO(), choices.astype(np.uint8) if choices.max(initial=0) < 256 else choices)
    return base64.b64encode(file.getvalue()).decode()


def decode_choices(text: object, model: Architecture, tokens: int) -> Choices:
    """Read those of a sequence of `tokens`. A `ValueError` completes a sentence that starts with the field's name."""
    if not isinstance(text, str):
        raise ValueError("is missing" if text is None else "is not a string")
    try:
        values = np.lib.format.read_array(io.BytesIO(base64.b64decode(text)))
    except Exception as error:  # numpy rejects a header with exceptions of many types
        raise ValueError(f"is not base64 of a .npy array: {error}") from None
    if values.ndim == 3 and values.shape[1] == len(model.layers):  # vLLM has entries for dense layers too
        values = values[:, model.expert_layers]
    if values.shape != (shape := (tokens - 1, *model.routing_shape)) or values.dtype.kind not in "iu":
        raise ValueError(f"holds {values.dtype} of shape {values.shape}, where integers of shape {shape} are needed")
    values, count = np.sort(values), model.experts.count if model.experts else 0
    if values.size and not 0 <= values.min() <= values.max() < count:
        raise ValueError(f"names an expert that is not among the model's {count}")
    if (repeats := np.argwhere(values[..., 1:] == values[..., :-1])).size:
        raise ValueError(f"names one expert twice for token {repeats[0, 0]}")
    return values.astype(np.int16)
