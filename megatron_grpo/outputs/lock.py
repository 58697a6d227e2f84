"""Keep a second job out of a run's folder."""

import errno
import fcntl
import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_grpo.errors import InputError, writing

logger = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The kernel drops the lock when its process ends, so a killed job leaves none."""
    path = folder / ".lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)  # a buffer would fail again as it closes, if the disk is full
    except OSError as error:
        raise InputError(f"output_dir: cannot write to {error.filename or folder}: {error.strerror}") from error
    with file:
        file.seek(0)
        holder = file.read(1024).decode(errors="replace")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"{folder} is in use by another job ({holder})") from None
            logger.warning("%s has no file locks, so nothing keeps a second job out of it", folder)
        if re.fullmatch(r"(process \d+ on \S*)?", holder):  # another program's file serves as a lock, unchanged
            with writing(path):
                file.truncate(0)
                file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield
