"""Find the images that a row shows the model, and mark the place of each in its prompt."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron_grpo.chat.image_parts import MARK, WRITTEN_MARK, content_of, converted, is_image_part
from megatron_grpo.data.image_store import ImageStore
from megatron_grpo.data.media import has_mark, may_be_media
from megatron_grpo.data.prompt_format import PromptFormat, fold, is_nan, parse_cell, written_messages
from megatron_grpo.records import Demonstration, Message, UnreadImage, as_messages

_USUAL_COLUMNS = ("image", "images")


class Illustrated(NamedTuple):
    """A row with images. Its texts have `MARK` in their places."""

    content: str | list[Message]
    demonstration: Demonstration | None
    images: tuple[UnreadImage, ...]


class RowImages:
    """For the rows of one data set."""

    def __init__(self, key: str | None, unseen: Sequence[str]) -> None:
        names = [fold(key)] if key else _USUAL_COLUMNS
        self.columns = tuple(name for name in names if name not in map(fold, unseen))
        self._store = ImageStore()

    def read(
        self, row: Mapping[str, Any], prompt_format: PromptFormat, folder: Path
    ) -> tuple[Illustrated, dict[str, Any]] | None:
        """The row, and new values for its columns that held images. None if it has none. Raises ValueError.

        `row` has the prompt's columns and `self.columns`, by folded name. Paths are relative to `folder`.
        """
        prompt = {name: row[name] for name in prompt_format.columns}
        with_parts = {name: each for name, value in prompt.items() if (each := _messages_with_images(value))}
        names = [
            name
            for name in self.columns
            if name not in prompt and _holds_images(row.get(name), prompt, bool(with_parts), folder)
        ]
        if not names and not with_parts:
            return None
        if len(names) > 1:
            raise ValueError(f"both {names[0]!r} and {names[1]!r} hold images; choose one with data.image_key")
        try:
            stored = {name: self._read_column(row[name], folder) for name in names}
        except ValueError as error:
            if may_be_media(row[names[0]]):
                raise
            # Such as a container's name, beside a prompt that has HTML's <img>.
            raise ValueError(f"{error}. If {names[0]!r} holds no picture, list it in data.unseen_columns") from None
        given = [image for each in stored.values() for image in (each if isinstance(each, list) else [each])]
        if with_parts:
            parts = [part for messages in with_parts.values() for part in _image_parts(messages)]
            empty = [part for part in parts if content_of(part) is None]
            if not empty and len(given) == len(parts):  # as some data has them twice
                given = []
            _require_count(len(empty), "image part(s) with no image of their own", len(given))
            unused = iter(given)
            for part in parts:
                image = next(unused) if content_of(part) is None else self._store.add(part, folder)
                part.clear()
                part.update(type="image", image=image)
            given = [part["image"] for part in parts]
        prompt |= {name: list(map(_with_marks, messages)) for name, messages in with_parts.items()}
        values = [prompt[name] for name in prompt_format.columns]
        content, demonstration = prompt_format.build(values), prompt_format.demonstration(values)
        return _marked(content, demonstration, tuple(given), bool(with_parts)), stored | with_parts

    def are_named(self, row: Mapping[str, Any]) -> bool:
        return any(map(row.get, self.columns))

    def why_missing(self, row: Mapping[str, Any], content: str | list[Message], file_has_column: bool) -> str | None:
        """What is wrong with a row for which `read` found no image, given that other rows have some."""
        for name in self.columns:
            if not _is_blank(value := row.get(name)):
                return f"the column {name!r} has images in other rows, but here {value!r:.80}, which names no file"
        if file_has_column and any(WRITTEN_MARK in each["content"] for each in _showing(as_messages(content))):
            return f"the row has {WRITTEN_MARK} mark(s), but 0 images"
        return None

    def _read_column(self, value: Any, folder: Path) -> UnreadImage | list[UnreadImage]:
        if isinstance(value, str) and value.lstrip().startswith("["):  # a table's cell
            value = parse_cell(value)
        if isinstance(value, list | tuple):
            return [self._store.add(item, folder) for item in value if item is not None]
        return self._store.add(value, folder)


def _holds_images(value: Any, prompt: Mapping[str, Any], has_parts: bool, folder: Path) -> bool:
    """An `image` that names a container's holds none."""
    if _is_blank(value) or isinstance(value, int | float):
        return False
    if has_parts or may_be_media(value) or has_mark(prompt.values()):
        return True
    first = value[0] if isinstance(value, list | tuple) else value
    return isinstance(first, list) or os.path.isfile(folder / str(first).strip())  # a list is a row of pixels


def _is_blank(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):  # Arrow may give a missing image as {bytes: null, path: null}
        return all(item is None for item in (value.values() if isinstance(value, dict) else value))
    return value is None or is_nan(value) or (isinstance(value, str) and value.strip() in ("", "[]"))


def _messages_with_images(value: Any) -> list[Any] | None:
    """A copy of the messages in a column, if any has an image, with each image as a part of the content."""
    messages = written_messages(value) if isinstance(value, str) and "image" in value else value
    if not isinstance(messages, list) or not any(map(_has_images, messages)):
        return None
    copies = []
    for message in converted(messages, str, str):
        if _has_images(message):
            message = {fold(str(key)): each for key, each in message.items() if each is not None and not is_nan(each)}
            content = message.get("content", "")
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            parts = [*({"image": each} for each in _beside_content(message)), *parts]
            message = {key: each for key, each in message.items() if key not in _USUAL_COLUMNS}
            message["content"] = [{"image": p} if is_image_part(p) and not isinstance(p, dict) else p for p in parts]
        copies.append(message)
    return copies


def _has_images(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    content = message.get("content")
    return bool(_beside_content(message)) or (isinstance(content, list) and any(map(is_image_part, content)))


def _beside_content(message: Message) -> list[Any]:
    """The images that a message has under a key of their own, as in Ollama's."""
    given = [value for value in map(message.get, _USUAL_COLUMNS) if isinstance(value, list) or may_be_media(value)]
    return [each for value in given for each in (value if isinstance(value, list) else [value])]


def _image_parts(messages: list[Any]) -> Iterator[dict[str, Any]]:
    return (part for message in filter(_has_images, messages) for part in filter(is_image_part, message["content"]))


def _with_marks(message: Any) -> Any:
    if not _has_images(message):
        return message
    parts = [{"type": "text", "text": MARK} if is_image_part(part) else part for part in message["content"]]
    return message | {"content": parts}


def _marked(
    content: str | list[Message], demonstration: Demonstration | None, images: tuple[UnreadImage, ...], has_parts: bool
) -> Illustrated:
    """Without parts, images take the places of written marks. Without those, they open the first user message."""
    prompt, completion = as_messages(content), demonstration.completion if demonstration else ""
    messages = [
        *prompt,
        *([{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion),
    ]
    showing = _showing(messages)
    if not has_parts and (marks := sum(each["content"].count(WRITTEN_MARK) for each in showing)):
        _require_count(marks, f"{WRITTEN_MARK} mark(s)", len(images))
        for message in showing:
            message["content"] = message["content"].replace(WRITTEN_MARK, MARK)
    elif not has_parts:
        if not (first := next((each for each in showing if each["role"] == "user"), None)):
            raise ValueError(f"the row has images, but no user message and no {WRITTEN_MARK} mark for them")
        first["content"] = MARK * len(images) + first["content"]
    if any(MARK in each.get("content", "") for each in messages if each["role"] == "assistant"):
        raise ValueError("an assistant message has an image, which the model could not have written")
    if sum(each["content"].count(MARK) for each in showing) != len(images):
        raise ValueError(f"the row's text has the noncharacter {MARK!a}, which stands for an image here; remove it")
    return Illustrated(prompt[0]["content"] if isinstance(content, str) else prompt, demonstration, images)


def _showing(messages: list[Message]) -> list[Message]:
    return [each for each in messages if each["role"] != "assistant" and "content" in each]


def _require_count(places: int, noun: str, images: int) -> None:
    if places != images:
        raise ValueError(f"the row has {places} {noun}, but {images} image(s)")
