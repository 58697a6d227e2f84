"""How the agents' host and its processes exit: each cleans up what it made itself, as a script would."""

import atexit
import gc
import io
import logging
import multiprocessing.process
import multiprocessing.util
import os
import weakref
from contextlib import suppress
from typing import Any, NoReturn

from megatron_grpo.usercode.keeper import has_children, kill_descendants


def forget_inherited_cleanups() -> None:
    """After a fork. Or the first process to exit would stop the server, or remove the folder, that all share."""
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    atexit._clear()
    for function in (logging.shutdown, finalize._exitfunc, multiprocessing.util._exit_function):  # type: ignore[attr-defined]
        atexit.register(function)


def exit_as_a_script() -> NoReturn:
    """The parts of Python's own exit that a script counts on. The rest would copy all the memory that is shared."""
    for child in multiprocessing.active_children():
        if not child.daemon:  # an exit function would wait for it. A `Pool` ends its own, and hangs if one was killed
            child.kill()
    atexit._run_exitfuncs()
    for file in [each for each in gc.get_objects() if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter)]:
        with suppress(Exception):
            file.flush()
    if has_children():
        kill_descendants(os.getpid())
    os._exit(0)
