"""The gated delta rule in flash-linear-attention's Triton kernels, where that optional package works."""

import importlib
import importlib.util
import logging
import re
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch

from megatron_grpo.kernels.delta.rule import Tokens
from megatron_grpo.kernels.delta.segments import Segments

logger = logging.getLogger(__name__)

_MOST_KEY_DIM = 256


def supports(tokens: Tokens) -> bool:
    """Whether fla can run the scan. It multiplies in 16 bits or TF32, so float32 stays with torch."""
    key = tokens.key
    return key.is_cuda and key.dtype == torch.bfloat16 and key.shape[2] <= _MOST_KEY_DIM and bool(_kernel(key.device))


def scan(tokens: Tokens, state: torch.Tensor | None, segments: Segments) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute `rule.scan`."""
    kernel = _kernel(tokens.key.device)
    assert kernel is not None
    output, state = kernel(
        q=tokens.query[None],
        k=tokens.key[None],
        v=tokens.value[None],
        g=tokens.log_decay[None],
        beta=tokens.strength[None],
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=segments.bounds,
        chunk_indices=segments.chunks,  # or it would read the bounds back from the device
    )
    return output.squeeze(0), state


@cache
def _kernel(device: torch.device) -> Callable[..., Any] | None:
    if importlib.util.find_spec("fla") is None:
        problem: str | None = "is not installed (pip install 'megatron-grpo[fla]')"
    else:
        try:
            operators = importlib.import_module("fla.ops.gated_delta_rule")
            if (problem := _problem(device)) is None:
                logger.info("using flash-linear-attention")
                return operators.chunk_gated_delta_rule
        except Exception as error:
            problem = f"does not load ({type(error).__name__}: {error})"
    logger.warning("the delta rule runs in plain torch, which is slower, as flash-linear-attention %s", problem)
    return None


def _problem(device: torch.device) -> str | None:
    if _version(importlib.import_module("fla")) < (0, 6):
        return "is older than 0.6 (pip install --upgrade fla-core)"
    # It would run forward, and raise only in the first backward.
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    miscompiled = hopper and (3, 4) <= _version(importlib.import_module("triton")) < (3, 7, 1)
    if miscompiled and not _has_tilelang():
        return "needs Triton 3.7.1, or tilelang with nvcc, on Hopper (pip install 'megatron-grpo[fla]')"
    return None


def _has_tilelang() -> bool:
    """Whether tilelang is there with a compiler. Without one, fla does not use it."""
    finds_compiler = getattr(importlib.import_module("fla.utils"), "has_usable_nvcc", lambda: True)
    return importlib.util.find_spec("tilelang") is not None and finds_compiler()


def _version(module: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", module.__version__)[:3]))
