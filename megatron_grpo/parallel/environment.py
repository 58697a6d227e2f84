"""What a launcher and a rank tell each other through the environment. Importing this does not import torch."""

import ipaddress
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

# Our own launcher names a file to meet in, so that no port is opened for it, and gives its process id.
STORE_VARIABLE = "MEGATRON_GRPO_STORE"
PARENT_VARIABLE = "MEGATRON_GRPO_PARENT"
LISTENER_VARIABLE = "MEGATRON_GRPO_LISTENER"  # the first rank's handle on a connection to it, for callbacks

# The monitor ends a job that hangs, and says where. No store or collective should give up before it does.
COLLECTIVE_TIMEOUT = timedelta(days=7)

_our_defaults: set[str] = set()


def is_rank() -> bool:
    """Whether this process is already one rank of a job."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_initialized()) or ("RANK" in os.environ and "WORLD_SIZE" in os.environ)


def startup_timeout(timeout: float | None) -> timedelta:
    """Return `train.timeout` as a limit for the waits that come before there is a monitor."""
    return timedelta(seconds=min(timeout, COLLECTIVE_TIMEOUT.total_seconds())) if timeout else COLLECTIVE_TIMEOUT


@contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Set a variable inside the block, unless the user has."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    _our_defaults.add(name)
    try:
        yield
    finally:
        _our_defaults.remove(name)
        os.environ.pop(name, None)


def users_environment() -> dict[str, str]:
    """Return the environment without our defaults, which may not suit other programs."""
    return {name: value for name, value in os.environ.items() if name not in _our_defaults}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
