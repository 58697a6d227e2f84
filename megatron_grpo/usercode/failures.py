"""Say in one line why the user's code failed, and where, without the secrets that it was given."""

import asyncio
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, Self

from megatron_grpo.usercode.code_files import is_library_file

FAILURES = (Exception, SystemExit, asyncio.CancelledError)

_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep
_MAX_TRACEBACK = 20_000  # characters
GIVEN_SECRETS: dict[str, str] = {}  # those that this process's code has got, by their variables


class MisuseError(Exception):
    """A function could not be called, or what it returned is of no use. The text says all."""


class Cause(str):
    """One line on why the user's code failed. Files get only the line; the error that stops a run has the rest."""

    traceback: str

    def __new__(cls, line: str, traceback: str = "") -> Self:
        cause = super().__new__(cls, storable(line))
        half = _MAX_TRACEBACK // 2
        is_long = len(traceback) > _MAX_TRACEBACK
        cause.traceback = storable(f"{traceback[:half]}\n...\n{traceback[-half:]}" if is_long else traceback)
        return cause


def describe_error(error: BaseException) -> Cause:
    """Name the error, and the last place in the user's own code, if it passed through any."""
    whole = "".join(traceback.format_exception(error))
    frames = traceback.extract_tb(error.__traceback__)
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
        frames += traceback.extract_tb(error.__traceback__)
    if isinstance(error, MisuseError):
        return Cause(str(error), whole if error.__cause__ else "")
    frame = _last_of_the_users(frames) or frames[-1]
    return Cause(
        f"{type(error).__name__}: {hide_secrets(str(error)):.300} ({Path(frame.filename).name}:{frame.lineno})", whole
    )


def describe_stack(frame: FrameType | None) -> Cause:
    """Say where a thread stands. If it is in an event loop that waits, that is where the loop's tasks stand."""
    stacks = [traceback.extract_stack(frame)]
    if stacks[0][-1].filename.endswith("selectors.py"):
        with suppress(RuntimeError):  # there is no loop
            stacks[:0] = (traceback.StackSummary.extract(_awaiting(task.get_coro())) for task in asyncio.all_tasks())
    place = next(filter(None, map(_last_of_the_users, stacks)), stacks[-1][-1])
    whole = "".join(f"Stack (most recent call last):\n{''.join(stack.format())}" for stack in stacks)
    return Cause(f"in {place.name} ({Path(place.filename).name}:{place.lineno})", whole)


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


def _last_of_the_users(frames: list[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    own = [frame for frame in frames if not is_library_file(frame.filename)]
    return next((frame for frame in reversed(own) if not frame.filename.startswith((_OWN_FOLDER, "<"))), None)


def hide_secrets(text: str) -> str:
    """An error often repeats a key, as in the URL of a request that failed."""
    for variable, secret in GIVEN_SECRETS.items():
        text = text.replace(secret, f"${{{variable}}}")
    return text


def storable(value: Any) -> str:
    """Text that a file may hold: without secrets, and without half a surrogate pair."""
    return hide_secrets(str(value)).encode(errors="replace").decode()


def describe_exit(code: int) -> str:
    ending = f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
    return f"ended its process ({ending})"
