"""Whether a teacher or a KL reference reads a student's token ids as the student means them."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_grpo.chat.tokenizer import load_tokenizer, read_stop_ids
from megatron_grpo.errors import InputError

logger = logging.getLogger(__name__)

_REPLY = "Certainly"
ONE_TURN = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": _REPLY}]
MAX_UNKNOWN = 1024  # ids of the student's that the teacher's tokenizer may lack

Difference = tuple[int, str, str | None]  # an id, the student's token, and the teacher's if it has one


def require_same_vocabulary(student: Path, teacher: Path, key: str = "teacher.path") -> None:
    try:
        ours, theirs = _tokens(student), _tokens(teacher)
    except InputError as error:
        raise InputError(f"{key}: cannot compare the two vocabularies: {error}") from None
    differences = ((id_, text, theirs.get(id_)) for id_, text in sorted(ours.items()) if theirs.get(id_) != text)
    check_differences(differences, f"{key}: {teacher}")


def check_differences(differences: Iterable[Difference], teacher: str) -> None:
    """Stops reading the differences as soon as the outcome is known."""
    for count, (id_, ours, theirs) in enumerate(differences, 1):
        if theirs is not None:
            cause = f"its token {id_} is {theirs!r}, and the student's is {ours!r}"
        elif count > MAX_UNKNOWN:
            cause = f"it lacks over {MAX_UNKNOWN:,} of the student's tokens, such as {ours!r}"
        else:
            continue
        raise InputError(f"{teacher} has another vocabulary than the student: {cause}")


def compare_turn_ends(student: Path, teacher: Path) -> None:
    """Warn if a teacher would end a turn with another token than the student."""
    (our_end, our_stops), (their_end, their_stops) = _ends(student), _ends(teacher)
    if our_end != their_end:
        _warn_of_ends("teacher.path", their_end, our_end)
    elif our_stops != their_stops:
        _warn_of_ends("teacher.path", " or ".join(their_stops), " or ".join(our_stops))


def compare_served_turn(turn: str, tokenizer: Any, stop_ids: Iterable[int], teacher: str) -> None:
    """The same for a server, whose chat template has rendered `ONE_TURN` as `turn`."""
    ours, theirs = _turn_end(tokenizer, _spelt(tokenizer, stop_ids)), turn.rpartition(_REPLY)[2].strip()
    if _REPLY in turn and theirs and ours not in theirs:
        _warn_of_ends(teacher, theirs, ours)


def _warn_of_ends(teacher: str, theirs: str, ours: str) -> None:
    logger.warning(
        "%s ends its turns with %s, and the student with %s. Where the teacher thinks the student's EOS unlikely, it "
        "teaches the student not to stop; give the student the teacher's chat template and EOS",
        teacher,
        theirs,
        ours,
    )


def _ends(folder: Path) -> tuple[str, list[str]]:
    """The token that ends a turn, and all that end a completion."""
    tokenizer = load_tokenizer(folder)
    try:
        stops = _spelt(tokenizer, read_stop_ids(folder, tokenizer))
    except InputError:  # a teacher samples nothing, and so need not name any
        stops = []
    return _turn_end(tokenizer, stops), stops


def _turn_end(tokenizer: Any, stops: list[str]) -> str:
    """The first stop token that the chat template puts after a reply. Without one, the tokenizer's EOS."""
    try:
        tail = tokenizer.apply_chat_template(ONE_TURN, tokenize=False).rpartition(_REPLY)[2]
    except Exception:  # there is no template, or it raises what it likes
        tail = ""
    written = min((stop for stop in stops if stop in tail), key=tail.find, default=None)
    return str(written or tokenizer.eos_token or next(iter(stops), "no token"))


def _spelt(tokenizer: Any, ids: Iterable[int]) -> list[str]:
    return [tokenizer.decode([id_]) or f"id {id_}" for id_ in sorted(ids)]


def _tokens(folder: Path) -> dict[int, str]:
    return {id_: text for text, id_ in load_tokenizer(folder).get_vocab().items()}
