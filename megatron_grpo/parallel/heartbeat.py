"""Signs that this process is getting on with its work. A job in which no rank gives one for `train.timeout` is hung."""

import sys

_beats = 0


def beat() -> None:
    """Note that some work is done, such as a micro-batch, a token or a tensor. It is cheap, and safe on any thread."""
    global _beats
    _beats += 1


def count_beats() -> int:
    return _beats + len(sys.modules)  # imports count too: from a network file system they take minutes
