"""Whether a teacher or a KL reference reads a student's token ids as the student means them."""

from collections.abc import Iterable
from pathlib import Path

from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.errors import InputError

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


def _tokens(folder: Path) -> dict[int, str]:
    return {id_: text for text, id_ in load_tokenizer(folder).get_vocab().items()}
