"""Whether NVIDIA's optional packages work here. Half-installed, they fail in ways that are no ImportError."""

import importlib
import importlib.util
import logging
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.attention import activate_flash_attention_impl

from megatron_grpo.errors import InputError

logger = logging.getLogger(__name__)

# What must import. Without amp_C, a Python-only build of apex imports, and fails only in its optimizer.
PACKAGES = {"transformer_engine": ("transformer_engine.pytorch",), "apex": ("apex.optimizers", "amp_C")}


class Status(NamedTuple):
    installed: bool
    problem: str | None = None  # completes a sentence that starts with the package's name


@cache
def status(package: str) -> Status:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:  # a bare folder of that name is not an installation
        return Status(False, "is not installed")
    if package == "apex" and not Path(spec.origin).with_name("optimizers").is_dir():
        return Status(True, "is the unrelated package of that name on PyPI, not NVIDIA's (pip uninstall apex)")
    try:
        for module in PACKAGES[package]:
            importlib.import_module(module)
    except Exception as error:
        return Status(True, f"is installed but does not import ({type(error).__name__}: {error})")
    return Status(True, None if has_gpu() else "needs a CUDA device")


def has_gpu() -> bool:
    return torch.cuda.is_available()


@cache
def prefer_flash_attention_3(device: torch.device) -> None:
    """Have torch's flash operators run FlashAttention-3, if it is installed. It runs only on Hopper."""
    if torch.cuda.get_device_capability(device)[0] != 9 or not importlib.util.find_spec("flash_attn_interface"):
        return
    try:
        activate_flash_attention_impl("FA3")
    except Exception as error:
        logger.warning("not using FlashAttention-3, which does not load (%s: %s)", type(error).__name__, error)
    else:
        logger.info("using FlashAttention-3")


def require_transformer_engine(setting: str, error: type[InputError] = InputError) -> None:
    if problem := status("transformer_engine").problem:
        raise error(
            f"{setting} is transformer_engine, which {problem}. On a machine with a GPU, install it with "
            f"`pip install --no-build-isolation 'megatron-grpo[te]'`; or leave {setting} at its default"
        )
