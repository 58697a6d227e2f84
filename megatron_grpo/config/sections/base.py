"""What every section of the schema shares."""

import difflib
from collections.abc import Iterable
from enum import Enum

from pydantic import BaseModel, ConfigDict

# Each lies far above real use, and stops a slip of the keyboard before it fills the memory.
MAX_RANKS = 65_536
MAX_SAMPLES = 65_536  # of one prompt
MAX_STEP_SAMPLES = 1_048_576
MAX_NEW_TOKENS = 16_777_216


class Section(BaseModel):
    # `defer_build`: reward workers and agents only unpickle their sections, and so start sooner.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class Location(Enum):
    """Marks, through `Annotated`, a value that the loader makes absolute."""

    PATH = "always a path"
    PATH_OR_NAME = "a path if it exists or is written like one; otherwise a hub name"
    PROGRAM = "a path if it has a slash; otherwise a program on PATH"
    FUNCTION = "file.py:name has a path in it; module:name and built-in names have none"
    SOURCE = "a path or a glob, unless it starts with generated: or hub:"


def closest(word: str, known: Iterable[str]) -> str | None:
    by_fold = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower().replace("-", "_"), by_fold, n=1, cutoff=0.7)
    return by_fold[close[0]] if close else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of an error message: the closest of `known`, or nothing."""
    return f"; did you mean {close}?" if (close := closest(word, known)) else ""
