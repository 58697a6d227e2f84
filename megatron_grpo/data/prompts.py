"""Rows from any source, checked once and kept compactly, as a sequence of `Prompt`."""

import functools
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

from megatron_grpo.chat.tools import PromptWithTools
from megatron_grpo.data.media import require_no_media
from megatron_grpo.data.prompt_format import PromptFormat, fold, is_nan
from megatron_grpo.data.readers.arrow_values import ArrowRow, Restore
from megatron_grpo.data.row_images import Illustrated, RowImages
from megatron_grpo.data.tools import read_tools
from megatron_grpo.errors import InputError
from megatron_grpo.records import Demonstration, Message, Prompt

Rows = Iterable[tuple[int, Mapping[str, Any]]]  # each with its line, or its number where there are no lines


class _FileColumns(NamedTuple):
    """What the rows of one file share, if they have the same columns."""

    source: str
    source_name: str | None  # in a mixture
    folded: tuple[str, ...]
    written: tuple[str, ...]
    prompt_format: PromptFormat
    prompt_positions: tuple[int, ...]
    tools_position: int | None
    # Only for Parquet and hub data:
    for_model: list[Restore]  # by position
    for_rewards: dict[str, Restore]  # by folded name

    def shown(self, values: tuple[Any, ...], position: int) -> Any:
        """A value as the model is to see it."""
        return self.for_model[position](values[position]) if self.for_model else values[position]

    def content(self, values: tuple[Any, ...]) -> str | list[Message]:
        return self.prompt_format.build([self.shown(values, position) for position in self.prompt_positions])

    def demonstration(self, values: tuple[Any, ...]) -> Demonstration | None:
        return self.prompt_format.demonstration([self.shown(values, position) for position in self.prompt_positions])

    def columns(self, values: tuple[Any, ...]) -> dict[str, Any]:
        by_folded_name = {key: value for key, value in zip(self.folded, values, strict=True) if not is_nan(value)}
        return by_folded_name | {key: restore(by_folded_name.get(key)) for key, restore in self.for_rewards.items()}

    def tools(self, values: tuple[Any, ...]) -> list[dict[str, Any]] | None:
        return None if self.tools_position is None else read_tools(self.shown(values, self.tools_position))


class _PackedPrompt(NamedTuple):
    header: _FileColumns
    line: int
    content: str | list[Message]
    values: tuple[Any, ...]
    illustrated: Illustrated | None = None


class PromptSet(Sequence[Prompt]):
    """Every row has every column of the set, null where its file gave none or NaN.

    A column is there in lower case, and also as its file spells it.
    """

    def __init__(self, rows: list[_PackedPrompt], columns: Iterable[str]) -> None:
        self._rows = rows
        self._columns = {column: fold(column) for column in columns}

    @classmethod
    def read(
        cls,
        sources: Iterable[tuple[str, Rows]],
        prompt_format: PromptFormat,
        name: str | None = None,
        images: RowImages | None = None,
    ) -> Self:
        """Without `images`, a row that has any is refused."""
        rows: list[_PackedPrompt] = []
        columns: dict[str, None] = {}
        for source, records in sources:
            folder = Path(source).absolute().parent if os.path.isfile(source) else Path.cwd()
            headers: dict[tuple[str, ...], _FileColumns] = {}
            for line, record in records:
                keys, values = tuple(record), tuple(record.values())
                try:
                    if (header := headers.get(keys)) is None:
                        header = headers[keys] = _header(source, name, record, prompt_format)
                        columns |= dict.fromkeys(header.folded + header.written)
                    rows.append(_packed(header, line, values, images, folder))
                except (ValueError, TypeError) as error:
                    raise InputError(f"{source}:{line}: {error}") from None
            if not headers:
                raise InputError(f"{source}: has no rows")
        if images and any(row.illustrated for row in rows):  # in data that has no image at all, a mark is just text
            _require_no_missing_images(rows, images)
        return cls(rows, [column for column in columns if fold(column) != "prompt"])

    @classmethod
    def join(cls, sets: Sequence["PromptSet"]) -> Self:
        return cls([row for each in sets for row in each._rows], [name for each in sets for name in each._columns])

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> "PromptSet": ...
    def __getitem__(self, index: int | slice) -> "Prompt | PromptSet":
        if isinstance(index, slice):
            return PromptSet(self._rows[index], self._columns)
        header, line, content, values, illustrated = self._rows[index]
        by_folded_name = header.columns(values)
        columns, origin = (
            {name: by_folded_name.get(key) for name, key in self._columns.items()},
            f"{header.source}:{line}",
        )
        source, images = header.source_name, illustrated.images if illustrated else ()
        demonstration = illustrated.demonstration if illustrated else header.demonstration(values)
        if tools := header.tools(values):
            return PromptWithTools(
                content, columns, origin, tools, source=source, demonstration=demonstration, images=images
            )
        return Prompt(content, columns, origin, source=source, demonstration=demonstration, images=images)

    @functools.cached_property
    def has_images(self) -> bool:
        return any(row.illustrated for row in self._rows)

    def contents(self) -> Iterable[str | list[Message]]:
        """Each row's text or messages. This is much faster than building each `Prompt`."""
        return (row.content for row in self._rows)

    def stored(self, index: int) -> dict[str, Any]:
        """The values that a row has in its file."""
        row = self._rows[index]
        return {key: value for key, value in zip(row.header.folded, row.values, strict=True) if value is not None}

    def by_file(self) -> list["PromptSet"]:
        files = groupby(self._rows, lambda row: (row.header.source_name, row.header.source))
        return [PromptSet(list(rows), self._columns) for _, rows in files]

    def select(self, indices: Iterable[int]) -> "PromptSet":
        return PromptSet([self._rows[index] for index in indices], self._columns)

    def without(self, indices: Iterable[int]) -> "PromptSet":
        dropped = set(indices)
        return self.select(index for index in range(len(self)) if index not in dropped)

    @functools.cached_property
    def spans(self) -> dict[str | None, range]:
        """The rows of each source of a mixture. Without one, all rows are under None."""
        sizes = Counter(row.header.source_name for row in self._rows)
        ends = accumulate(sizes.values())
        return {name: range(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Checkpoints hold this, so it covers the values as stored, not as the model sees them."""
        header, _, content, values, _ = self._rows[0]
        with suppress(ValueError, TypeError):
            content = header.prompt_format.build([values[position] for position in header.prompt_positions])
        digest = hashlib.sha256(ascii(content).encode())  # stands for the prompt's key or template
        for start in range(0, len(self), 4096):
            rows = self._rows[start : start + 4096]
            batch = [dict(zip(row.header.folded, row.values, strict=True)) for row in rows]
            digest.update(json.dumps(batch, sort_keys=True, default=str).encode())
        return digest.hexdigest()


def _packed(
    header: _FileColumns, line: int, values: tuple[Any, ...], images: RowImages | None, folder: Path
) -> _PackedPrompt:
    row, prompt_format = dict(zip(header.folded, values, strict=True)), header.prompt_format
    if images and images.are_named(row) and (packed := _with_images(header, line, row, images, folder)):
        return packed
    try:
        require_no_media(row, prompt_format.columns, prompt_format.unseen_columns, bool(images))
        content = header.content(values)
        header.demonstration(values)
    except ValueError:  # only now are its messages searched for images, which would slow text down
        if images and (packed := _with_images(header, line, row, images, folder)):
            return packed
        raise
    # These, and the demonstration, are built again for each draw, to save memory. A broken one is refused here.
    header.tools(values)
    if header.for_rewards:
        header.columns(values)
    return _PackedPrompt(header, line, content, values)


def _with_images(
    header: _FileColumns, line: int, row: dict[str, Any], images: RowImages, folder: Path
) -> _PackedPrompt | None:
    """The row, if it has images. Its values then hold references in their place."""
    prompt_format, values = header.prompt_format, tuple(row.values())
    names = [name for name in (*prompt_format.columns, *images.columns) if name in header.folded]
    found = images.read(
        {name: header.shown(values, header.folded.index(name)) for name in names}, prompt_format, folder
    )
    if not found:
        return None
    illustrated, stored = found
    row = row | stored
    require_no_media(row, prompt_format.columns, (*prompt_format.unseen_columns, *stored), sees_images=True)
    if header.for_rewards:  # the new values are restored already
        header = header._replace(for_rewards={key: f for key, f in header.for_rewards.items() if key not in stored})
    header.tools(values := tuple(row.values()))
    header.columns(values)
    return _PackedPrompt(header, line, illustrated.content, values, illustrated)


def _require_no_missing_images(rows: list[_PackedPrompt], images: RowImages) -> None:
    with_column = {row.header.source for row in rows if any(name in row.header.folded for name in images.columns)}
    for header, line, content, values, illustrated in rows:
        row = dict(zip(header.folded, values, strict=True))
        if not illustrated and (cause := images.why_missing(row, content, header.source in with_column)):
            raise InputError(f"{header.source}:{line}: {cause}")


def _header(source: str, name: str | None, record: Mapping[str, Any], prompt_format: PromptFormat) -> _FileColumns:
    keys = tuple(record)
    folded = tuple(map(fold, keys))
    if len(set(folded)) < len(folded):
        twins = [key for key in keys if folded.count(fold(key)) > 1]
        raise ValueError(f"the columns {' and '.join(map(repr, twins))} differ only in case or spaces; rename one")
    choices = prompt_format.choices()
    prompt_format = next((each for each in choices if set(each.columns) <= set(folded)), choices[-1])
    for column in prompt_format.columns:
        if column not in folded:
            raise ValueError(prompt_format.missing(column, keys))
    positions = tuple(folded.index(column) for column in prompt_format.columns)
    tools = folded.index(prompt_format.tools_column) if prompt_format.tools_column in folded else None
    restorers = {fold(key): record.restorers[key] for key in keys} if isinstance(record, ArrowRow) else {}
    for_model = [each.for_model for each in restorers.values()]
    for_rewards = {key: each.for_rewards for key, each in restorers.items() if each.for_rewards}
    written = tuple(key.strip() for key in keys)
    return _FileColumns(source, name, folded, written, prompt_format, positions, tools, for_model, for_rewards)
