"""Import bitsandbytes, which takes a second or two, and so only where 4-bit weights need it."""

import sys
from functools import cache
from importlib import import_module
from logging import getLogger
from typing import Any

from megatron_grpo.errors import InputError


@cache
def import_bitsandbytes() -> Any:
    """Return `bitsandbytes.functional`.

    On some CPUs its import fetches code from the hub through `kernels`, for a product that we never call. So that
    package is hidden meanwhile.
    """
    logger, shown = getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    logger.disabled, sys.modules["kernels"] = True, None  # type: ignore[assignment]
    try:
        return import_module("bitsandbytes.functional")
    except ImportError as error:
        raise InputError(f"4-bit weights need bitsandbytes, which does not import: {error}; pip install it") from error
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        if shown:
            sys.modules["kernels"] = shown
