"""Tell rows that have images, video or audio. The model would be trained on their text alone."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

UNSUPPORTED = "training on images, video or audio is not supported, and the model would get only the text"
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
_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")
_ENCODED = ("data:image/", "data:video/", "data:audio/", "iVBORw0KGgo", "/9j/4", "R0lGOD", "UklGR")  # those, in base64


def require_no_media(row: Mapping[str, Any], prompt_columns: Sequence[str] = (), unseen: Sequence[str] = ()) -> None:
    """`row` is by folded name. Raises ValueError."""
    if column := _find_media({name: value for name, value in row.items() if name not in unseen}, prompt_columns):
        raise ValueError(
            f"the column {column!r} holds or names media: {UNSUPPORTED}. If only rewards or tools are to see it, "
            "name it in data.unseen_columns, and give it as text or bytes"
        )


def _find_media(row: Mapping[str, Any], prompt_columns: Sequence[str]) -> str | None:
    """The first column that has some. An `image` that names a container's is none."""
    for name, value in row.items():
        depth = 0
        while isinstance(value, list | tuple):
            value, depth = value[0] if value else None, depth + 1
        if depth > 1 and value is not None and _NAME.fullmatch(name):  # an array of pixels
            return name
        if value is None or isinstance(value, int | float) or name in prompt_columns or name.startswith(_FOR_REWARDS):
            continue
        if _is_embedded(value) or (_NAME.fullmatch(name) and _may_be_media(value)):
            return name
        if (_NAME.fullmatch(name) and value) or _names_a_file(value):
            prompt = str([row.get(column) for column in prompt_columns])
            if _MARK.search(prompt):
                return name
    return None


def media_in_message(message: Mapping[str, Any]) -> str | None:
    """The type of a part, as OpenAI, Anthropic and transformers write them, or the key, as Ollama and Qwen do."""
    content = message.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    names = [str(part.get("type")) for part in parts]
    names += [
        key
        for each in (message, *parts)
        for key, value in each.items()
        if _NAME.fullmatch(key) and _may_be_media(value)
    ]
    return next((name for name in names if _NAME.fullmatch(name)), None)


def _is_embedded(value: Any) -> bool:
    if isinstance(value, Mapping):  # as `datasets` stores an Image, or an Audio
        return value.keys() == {"bytes", "path"} and (_is_embedded(value["bytes"]) or _names_a_file(value["path"]))
    if isinstance(value, str | bytes):
        return value.startswith(_ENCODED) if isinstance(value, str) else value.startswith(_MAGIC)
    return type(value).__module__.startswith("PIL.")


def _may_be_media(value: Any) -> bool:
    """Whether a value under a name such as `image` could be media."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_may_be_media, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str):
        return _names_a_file(value) or value.startswith((*_ENCODED, "http://", "https://", "file://", "s3://"))
    return value is not None and not isinstance(value, int | float)


def _names_a_file(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_names_a_file, value.values()))
    return isinstance(value, str) and value[-9:].lower().rstrip("'\"]").endswith(
        _SUFFIXES
    )  # a CSV's cell may be a list
