"""Choose a rank's device. A machine with GPUs never trains on its CPU without a word."""

import logging
import os
import socket
import sys
import warnings
from pathlib import Path

import torch

from megatron_grpo.errors import InputError

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_NO_GPUS = ("", "-1", "NoDevFiles")  # as CUDA_VISIBLE_DEVICES; the last is SLURM's


def claim_device() -> torch.device:
    require_usable_gpus()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        ranks = os.environ.get("LOCAL_WORLD_SIZE", index + 1)
        raise InputError(f"{ranks} ranks on {socket.gethostname()} need a GPU each, but it has {count}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def require_usable_gpus() -> None:
    """Refuse a GPU that torch cannot use. A CPU build, or a container given no GPU, may be meant, and only warns."""
    if problem := _gpu_problem():
        message = f'{problem}. To use the CPU on purpose, set CUDA_VISIBLE_DEVICES=""'
        if torch.backends.cuda.is_built() and _driver_shows_gpu():
            raise InputError(message)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            logger.warning("using the CPU: %s", message)


def _gpu_problem() -> str | None:
    with warnings.catch_warnings(action="ignore"):  # of the cause, which is raised again below
        if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS or torch.cuda.is_available() or not _has_gpu():
            return None
    return f"{socket.gethostname()} has an NVIDIA GPU, but torch {torch.__version__} cannot use it: {_cause()}"


def _has_gpu() -> bool:
    """Ask the driver, and then the PCI bus, which needs no driver at all."""
    on_bus = (
        (card / "vendor").read_text().startswith(_NVIDIA) and (card / "class").read_text().startswith(_DISPLAY_CLASS)
        for card in _PCI_DEVICES.glob("*")
    )
    return _driver_shows_gpu() or any(on_bus)


def _driver_shows_gpu() -> bool:
    """NVML answers whatever the driver's age, but only through a CUDA build."""
    return torch.cuda.device_count() > 0 or any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _cause() -> str:
    if not torch.backends.cuda.is_built():
        return "it is a CPU build. Install a CUDA build of torch"
    try:
        torch.cuda.init()
        said = "CUDA finds no device"
    except RuntimeError as error:
        said = str(error).partition("\n")[0].partition(". Please")[0].rstrip(".")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        f"{said}{f', with CUDA_VISIBLE_DEVICES={visible}' if visible else ''}. This build needs a driver for "
        f"CUDA {torch.version.cuda}; see what nvidia-smi shows, in the container if there is one"
    )


if __name__ == "__main__":  # `make quickstart` asks, and takes the CPU if this fails
    if found := _gpu_problem():
        sys.exit(f"\nWARNING: the quick start will run on the CPU. {found}.\n")
