"""Whether NVIDIA's optional packages work here. Half-installed, they fail in ways that are no ImportError."""

import importlib
import importlib.util
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_grpo.errors import InputError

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


def require_transformer_engine(setting: str, error: type[InputError] = InputError) -> None:
    if problem := status("transformer_engine").problem:
        raise error(
            f"{setting} is transformer_engine, which {problem}. On a machine with a GPU, install it with "
            f"`pip install --no-build-isolation 'megatron-grpo[te]'`; or leave {setting} at its default"
        )
