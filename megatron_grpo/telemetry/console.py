"""Where the package's messages go."""

import logging
import sys

from tqdm import tqdm


def printable(text: str) -> str:
    """Spell out all that a terminal might obey or hide, such as escapes and changes of direction. Lines stay."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def say(text: str) -> None:
    """Print above the progress bar, escaped: a message may quote a model's text, as a reward's exception often does."""
    tqdm.write(printable(text), file=sys.stderr)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


def log_to_stderr() -> None:
    logger = logging.getLogger("megatron_grpo")
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.setLevel(logging.INFO)
