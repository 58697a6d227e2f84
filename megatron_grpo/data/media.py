"""Tell rows that have images, video or audio which the model would not get. It would be trained on their text alone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megatron_grpo.chat.image_files import MAGIC, is_picture
from megatron_grpo.chat.image_parts import is_encoded
from megatron_grpo.chat.template import NO_VISION

_KINDS = "image|img|picture|photo|screenshot|video|audio"
_NAME = re.compile(
    rf"((decoded|input|query|question)_)?({_KINDS})s?(_?\d+|_?(path|url|file|filename|bytes|base64|b64|data|list)s?)?"
    r"|pixel_values|multi_modal_data"
)
_FOR_REWARDS = ("reference_", "target_", "gold_", "answer", "solution", "ground_truth")
_MARK = re.compile(rf"<\|?(start_of_)?({_KINDS}|vision)(_pad|_start|[ _]?\d+)?\|?>|\[IMG\]", re.IGNORECASE)
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".mp4", ".webm", ".mov", ".mkv", ".avi", ".wav", ".mp3", ".flac", ".ogg"),
)
_DATA_URLS = ("data:video/", "data:audio/")
_URLS = (*_DATA_URLS, "http://", "https://", "file://", "s3://")
_SOUND_OR_FILM = re.compile(r"video|audio|\.(mp4|webm|mov|mkv|avi|wav|mp3|flac|ogg)\b")


def require_no_media(
    row: Mapping[str, Any], prompt_columns: Sequence[str] = (), unseen: Sequence[str] = (), sees_images: bool = False
) -> None:
    """`row` is by folded name. Raises ValueError."""
    if column := _find_media({name: value for name, value in row.items() if name not in unseen}, prompt_columns):
        cause = why_unseen(f"{column} {row[column]!r:.200}".lower())
        if sees_images and cause == NO_VISION:
            cause = "the model is shown only the column that data.image_key names, or else `image` or `images`"
        raise ValueError(
            f"the column {column!r} holds or names media, but {cause}. If only rewards or tools are to see it, "
            "name it in data.unseen_columns, and give it as text or bytes"
        )


def why_unseen(description: str) -> str:
    return "training on video or audio is not supported" if _SOUND_OR_FILM.search(description) else NO_VISION


def has_mark(prompt_values: Iterable[Any]) -> bool:
    """Whether a prompt has something like `<image>`."""
    return bool(_MARK.search(str(list(prompt_values))))


def _find_media(row: Mapping[str, Any], prompt_columns: Sequence[str]) -> str | None:
    """The first column that has some."""
    for name, value in row.items():
        depth = 0
        while isinstance(value, list | tuple):
            value, depth = value[0] if value else None, depth + 1
        if depth > 1 and value is not None and _NAME.fullmatch(name):  # an array of pixels
            return name
        if value is None or isinstance(value, int | float) or name in prompt_columns or name.startswith(_FOR_REWARDS):
            continue
        if _is_embedded(value) or (_NAME.fullmatch(name) and may_be_media(value)):
            return name
        if ((_NAME.fullmatch(name) and value) or _names_a_file(value)) and has_mark(map(row.get, prompt_columns)):
            return name
    return None


def media_in_message(message: Mapping[str, Any]) -> str | None:
    """The type of a part, as OpenAI, Anthropic and transformers write them, or the key, as Ollama and Qwen do."""
    content = message.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    names = [str(part.get("type")) for part in parts]
    names += [
        key for each in (message, *parts) for key, value in each.items() if _NAME.fullmatch(key) and may_be_media(value)
    ]
    return next((name for name in names if _NAME.fullmatch(name)), None)


def _is_embedded(value: Any) -> bool:
    if isinstance(value, Mapping):  # as `datasets` stores an Image, or an Audio
        return value.keys() == {"bytes", "path"} and (_is_embedded(value["bytes"]) or _names_a_file(value["path"]))
    if isinstance(value, str):
        return is_encoded(value) or value.startswith(_DATA_URLS)
    return value.startswith(MAGIC) if isinstance(value, bytes) else is_picture(value)


def may_be_media(value: Any) -> bool:
    """Whether a value under a name such as `image` could be media."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(may_be_media, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str):
        return _names_a_file(value) or is_encoded(value) or value.startswith(_URLS)
    return value is not None and not isinstance(value, int | float)


def _names_a_file(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_names_a_file, value.values()))
    ending = value[-9:].lower().rstrip("'\"]") if isinstance(value, str) else ""  # a CSV's cell may be a list
    return ending.endswith(_SUFFIXES)
