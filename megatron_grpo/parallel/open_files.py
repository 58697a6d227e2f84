"""Raise the process's limit on open files, which is usually 1,024, for the parts that hold many sockets."""

import resource

from megatron_grpo.errors import InputError

_SPARE = 512  # for the rest of the process
_reserved: dict[str, int] = {}


def reserve_open_files(setting: str, count: int) -> None:
    """Raise the limit for `count` more files, which the key `setting` asks for. Different keys add up."""
    wanted = _reserved | {setting: count}
    needed = sum(wanted.values()) + _SPARE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise InputError(f"the run needs {needed} open files, and {hard} are allowed; lower {' or '.join(wanted)}")
    if soft != resource.RLIM_INFINITY and needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    _reserved[setting] = count
