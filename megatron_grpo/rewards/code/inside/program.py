"""The process of a model's program. Nothing that it says is trusted."""

import atexit
import linecache
import site
import sys
import threading
import traceback
from contextlib import suppress
from types import ModuleType

from .remote import Peer

_FILE = "solution.py"


def run_script(source: int, is_line_buffered: bool) -> int:
    """Run it as Python would, without the time that Python takes to start and to shut down."""
    module, code = _prepare("__main__", is_line_buffered), 0
    try:
        _execute(source, module)
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        code = 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush()
    vars(module).clear()  # a file that it left open is written out
    _flush()
    return code


def serve_module(source: int, connection: int) -> int:
    """Import it, and then do what the examiner asks. Its `if __name__ == "__main__"` does not run."""
    module = _prepare("solution", is_line_buffered=False)
    _execute(source, module)
    Peer(connection, before_sending=_flush).serve(vars(module))
    return 0


def _prepare(name: str, is_line_buffered: bool) -> ModuleType:
    for number, stream in enumerate(("stdin", "stdout", "stderr")):
        file = open(number, "w" if number else "r", 1 if is_line_buffered else -1, closefd=False)  # noqa: SIM115
        setattr(sys, stream, file)
        setattr(sys, f"__{stream}__", file)
    sys.argv[:] = [_FILE]
    sys.path.insert(0, "/tmp")
    site.setquit()
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = _FILE
    return module


def _execute(source: int, module: ModuleType) -> None:
    with open(source) as file:
        text = file.read()
    linecache.cache[_FILE] = len(text), None, text.splitlines(keepends=True), _FILE  # for tracebacks
    exec(compile(text, _FILE, "exec"), vars(module))


def _flush() -> None:
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with suppress(Exception):  # the program may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
