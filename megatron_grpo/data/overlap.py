"""Find the prompts that two sets share, or that an earlier stage of the run has drawn or held out."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from megatron_grpo.chat.tools import tools_of
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.records import Prompt, as_messages

Role = Literal["drawn", "held_out"]

_NO_KEYS = np.zeros(0, np.uint64)


def shared_rows(prompts: PromptSet, others: PromptSet, system_prompt: str | None) -> list[int]:
    """The rows of `prompts` whose prompt, with its images, is also in `others`, whatever the other columns hold.

    A text equals a lone user message, and spaces around a text do not count.
    """
    smaller, larger = sorted((prompts, others), key=len)
    if not (common := set(_last_texts(smaller)).intersection(_last_texts(larger))):  # a cheap first sieve
        return []

    def candidates(rows: PromptSet) -> Iterable[tuple[int, str]]:
        found = (row for row, text in enumerate(_last_texts(rows)) if text in common)
        return ((row, _identity(rows[row], system_prompt)) for row in found)

    known = {identity for _, identity in candidates(others)}
    return [row for row, identity in candidates(prompts) if identity in known]


def row_keys(prompts: PromptSet, row: int) -> list[int]:
    """Hashes of its prompt and of its values. One or the other knows it again in another file or template."""
    texts = _identity(prompts[row], None), json.dumps(prompts.stored(row), sort_keys=True, default=str)
    return [int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") for text in texts]


def _last_texts(prompts: PromptSet) -> Iterable[str]:
    for content in prompts.contents():
        yield (content if isinstance(content, str) else content[-1].get("content", "")).strip()


def _identity(prompt: Prompt, system_prompt: str | None) -> str:
    messages = as_messages(prompt.content)
    if system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    trimmed = [message | {"content": message.get("content", "").strip()} for message in messages]
    return json.dumps(
        [trimmed, tools_of(prompt), *(image.digest for image in prompt.images)], sort_keys=True, default=str
    )


@dataclass(frozen=True)
class PromptHistory:
    keys: Mapping[str, NDArray[np.uint64]] = field(default_factory=dict)  # from `row_keys`, under ROLE-STAGE

    @classmethod
    def read(cls, path: Path) -> "PromptHistory":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(dict(arrays))

    def write(self, path: Path) -> None:
        np.savez(path, **self.keys)  # type: ignore[arg-type]

    def with_rows(self, role: Role, stage: int, prompts: PromptSet, rows: Iterable[int]) -> "PromptHistory":
        name = f"{role}-{stage}"
        added = np.array([key for row in set(rows) for key in row_keys(prompts, row)], np.uint64)
        return PromptHistory({**self.keys, name: np.union1d(self.keys.get(name, _NO_KEYS), added)})

    def before(self, role: Role, stage: int) -> set[int]:
        earlier = (self.keys.get(f"{role}-{number}", _NO_KEYS) for number in range(stage))
        return {key for keys in earlier for key in keys.tolist()}

    def with_drawn_by(self, other: "PromptHistory") -> "PromptHistory":
        """A copy in which every row that `other` has drawn counts as drawn before stage 1, so no split holds it out."""
        drawn = [keys for name, keys in other.keys.items() if name.startswith("drawn")]
        return PromptHistory({**self.keys, "drawn-0": np.concatenate([_NO_KEYS, *drawn])})
