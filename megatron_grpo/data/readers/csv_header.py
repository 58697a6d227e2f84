"""A table's header, which comes again wherever files were joined."""

import re
from collections import Counter
from collections.abc import Sequence

from megatron_grpo.data.prompt_format import fold

_INDEX = re.compile(r"\s*Unnamed: [\d.]+\s*")  # what pandas calls a column that had no name
# Up to three words and a note in brackets; or nothing, as above an index.
_NAME = re.compile(r"\s*+([^\W\d][\w.-]{0,40}+( [\w.-]{1,40}+){0,2}( ?\([\w ]{1,40}\))?:?)?\s*+")
_COMMON_WORD = re.compile(
    "(prompt|question|problem|query|queries|instruction|input|text|task|id|idx|index|level|source|category|answer|ans"
    "|solution|response|output|target|label|completion|truth|groundtruth|gt|gold|reference|expected|result"
    "|final|correct|ground)s?"
)


class Header:
    def __init__(self, cells: list[str], columns: Sequence[str]) -> None:
        """`columns` make the prompt. Raises ValueError with the cause, as `follow` does."""
        self.names, self._columns = _trimmed(cells), columns
        if twice := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise ValueError(f"the column {twice[0]!r} is there twice")
        named = [name for name in self.names if _key(name)]
        self._by_key, self._count = {_key(name): name for name in named}, len(named)

    def follow(self, cells: list[str]) -> bool:
        """Whether this row is the header again, in any order or spelling. If so, its order holds from here on."""
        if not all(_NAME.fullmatch(cell) or _key(cell) in self._by_key or _INDEX.fullmatch(cell) for cell in cells):
            return False
        if (names := _trimmed(cells)) == self.names:
            return True
        keys = [key for key in map(_key, names) if key]
        if len(set(keys)) < len(keys):
            return False
        if len(keys) == self._count and self._by_key.keys() == set(keys):
            self.names = [self._by_key.get(_key(name), "") for name in names]
            return True
        if len(keys) > 1 and self._is_another(names, keys):
            raise ValueError(
                f"this row ({', '.join(names):.200}) looks like the header of a second table, whose columns are not "
                f"{', '.join(self._by_key.values()):.200}. Give both the same names; if it is data, use JSON Lines"
            )
        return False

    def _is_another(self, names: list[str], keys: list[str]) -> bool:
        """Whether the row looks like a different header. Lone letters, such as options A to D, do not count."""
        known_keys = {key for key in self._by_key if len(key) > 1}
        pairs = list(zip(self.names, names, strict=False))
        prompts = [new for old, new in pairs if fold(old) in self._columns]
        common = [name for name in names if _key(name) in known_keys or _is_common(name)]
        if {"q", "a"} <= set(keys):
            common += [name for name in names if _key(name) in ("q", "a")]
        if any(" " in name and name not in common for name in prompts):  # a short prompt
            return False
        in_place = sum(_key(old) == _key(new) and _key(new) in known_keys for old, new in pairs)
        return (
            (len(common) > 1 and any(name in common for name in prompts))
            or len(known_keys.intersection(keys)) > 1
            or 2 * in_place >= len(keys)
        )


def _is_common(name: str) -> bool:
    """Whether a name is usual for a column: `problems`, `goldAnswer` or `Final answer (gold)`, but not `task_1`."""
    name = name.partition("(")[0].strip()
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d", name)
    are_common = [_COMMON_WORD.fullmatch(word.lower()) for word in words]
    return any(are_common) and (all(are_common) if " " in name else min(map(len, words)) > 1)


def _trimmed(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _key(name: str) -> str:
    """The spelling by which two headers are compared. It is empty for an index."""
    key = fold(name).replace(" ", "").replace("_", "").replace("-", "").replace('"', "")
    return "" if _INDEX.fullmatch(name) else key
