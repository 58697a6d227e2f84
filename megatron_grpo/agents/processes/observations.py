"""What a tool or an environment returns, as the content of a message."""

import json
from collections.abc import Mapping
from typing import Any

from megatron_grpo.chat.image_files import MAGIC, decoded_size, is_picture
from megatron_grpo.chat.image_parts import IMAGES, is_image_part, read_parts
from megatron_grpo.records import Message
from megatron_grpo.usercode.failures import MisuseError, hide_secrets

_MAX_RESULT = 5 << 20  # characters; more than any conversation may have
_IMAGE_FIELDS = {"type", "image", "image_url", "source", "data", "url", "path", "mimeType", "mime_type", "detail"}


def to_content(value: Any) -> Message:
    """A `content`, with its images if it has any. Raises ValueError for one that is damaged, or only named."""
    parts = [
        {"image": each} if _is_file(each) else each for each in (value if isinstance(value, list | tuple) else [value])
    ]
    if any(map(_is_image, parts)) and all(_is_image(each) or _is_text(each) or isinstance(each, str) for each in parts):
        content = read_parts(parts)
        for image in content[IMAGES]:
            decoded_size(image)
        return content | {"content": hide_secrets(content["content"])}
    if _holds_picture(value):
        raise ValueError("return an image alone, or in a list with only texts and other images")
    if isinstance(value, list) and value and all(map(_is_text, value)):
        value = read_parts(value)["content"]
    return {"content": hide_secrets(str(value))[:_MAX_RESULT]}


def to_messages(values: Any, method: str) -> list[Message]:
    if not isinstance(values, list) or not all(
        isinstance(m, Mapping) and m.keys() >= {"role", "content"} for m in values
    ):
        raise MisuseError(f"{method} gave {values!r:.60}, not a list of messages with a role and a content")
    return [json.loads(json.dumps({**m, "content": ""}, default=str)) | to_content(m["content"]) for m in values]


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes) and value.startswith(MAGIC)


def _holds_picture(value: Any, depth: int = 4) -> bool:
    """As text, it would show the model only its address in memory. The depth is bounded, as a list may hold itself."""
    if depth and isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds_picture(item, depth - 1) for item in items)
    return is_picture(value)


def _is_image(part: Any) -> bool:
    """A search's hit of the type `image`, with its title, is a result like any other. So is a container's name."""
    if not isinstance(part, dict):
        return is_picture(part)
    is_given = "type" in part or is_picture(part.get("image")) or isinstance(part.get("image"), bytes)
    return is_image_part(part) and is_given and part.keys() <= _IMAGE_FIELDS


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"
