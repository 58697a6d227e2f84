"""Images in messages: from the content parts that people write to our own form, and back.

In our form a content is always text. It has `MARK` wherever an image stands, and its message has them under `IMAGES`.
"""

import base64
import binascii
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from megatron_grpo.chat.image_files import decode, format_of, is_picture, to_png
from megatron_grpo.images import Image
from megatron_grpo.records import Message, UnreadImage

MARK = "\ufdd1"  # a noncharacter, which Unicode keeps for such uses
WRITTEN_MARK = "<image>"  # as verl and LLaVA write it
IMAGES = "shown_images"

# How PNG, JPEG, GIF, WebP, TIFF and BMP files begin in base64.
_ENCODED = re.compile(r"data:image/|iVBORw0KGgo|/9j/|R0lGOD|UklGR|SUkqA|TU0AK|Qk[0-3].{5}AAAA")
_TYPES = ("image", "image_url", "input_image", "image_pil")
# Where transformers, `datasets`, verl, OpenAI, Anthropic and MCP put an image, or a mapping that has it.
_HOLDERS = ("bytes", "image", "image_pil", "image_url", "source", "data", "base64", "url", "path", "file_id")
_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return is_picture(part)
    return part.get("type") in _TYPES or (part.get("type") is None and part.get("image") is not None)


def is_encoded(value: Any) -> bool:
    """Whether it is an image in base64, or a `data:` URL of one."""
    return isinstance(value, str) and bool(_ENCODED.match(value))


def content_of(value: Any) -> Any:
    """What a part, or a mapping such as {bytes, path}, holds of an image. None if it only marks a place."""
    while isinstance(value, Mapping):
        if own := next((key for key in _SIZES if value.get(key) is not None), None):
            raise ValueError(f"an image cannot have its own {own}; set the size in data.processor_kwargs")
        key = next((key for key in _HOLDERS if value.get(key) is not None), "")
        value = value.get(key)
        if key in ("data", "base64") and isinstance(value, str) and not value.startswith("data:"):
            return _from_base64(value)
    return value


def bytes_of(content: Any) -> bytes | None:
    """The file, unless `content` only names one."""
    if isinstance(content, bytes | bytearray):
        return bytes(content)
    if is_encoded(content) or (isinstance(content, str) and content.startswith("data:")):
        return _from_base64(content.rpartition(",")[2])
    return to_png(content) if is_picture(content) else None


def read_parts(parts: Iterable[Any]) -> Message:
    """The content and images of a message whose parts are texts, and images given as data. Raises ValueError."""
    pieces: list[Message] = []
    for part in parts:
        if not is_image_part(part):
            pieces.append({"content": part if isinstance(part, str) else str(part.get("text", ""))})
        elif (data := bytes_of(content := content_of(part))) is not None:
            pieces.append({"content": MARK, IMAGES: (Image.of(data),)})
        else:
            raise ValueError(
                f"give an image as data, such as bytes or a data: URL, not as {content!r:.80}; nothing is fetched"
            )
    return joined(pieces)


def joined(messages: Sequence[Message], separator: str = "") -> Message:
    """The content and images of all these, one after the other."""
    if not (images := tuple(images_in(messages))):
        return {"content": separator.join(each["content"] for each in messages)}
    texts = (each["content"] if IMAGES in each else each["content"].replace(MARK, "\ufffd") for each in messages)
    return {"content": separator.join(texts), IMAGES: images}


def images_in(messages: Iterable[Message]) -> Iterator[Any]:
    return (image for message in messages for image in message.get(IMAGES, ()))


def with_images(messages: list[Message], images: Sequence[Image | UnreadImage]) -> list[Message]:
    """Give each message as many of a row's images as it has marks."""
    if not images:
        return messages
    given, used = [], 0
    for message in messages:
        count = message.get("content", "").count(MARK)
        given.append(message if not count or IMAGES in message else message | {IMAGES: images[used : used + count]})
        used += count
    return given


def with_parts(message: Message, part_for: Callable[[Any], Message]) -> Message:
    """A message whose content is a list of parts, if it has images."""
    if IMAGES not in message:
        return message
    parts = []
    for text, image in zip(message["content"].split(MARK), [*message[IMAGES], None], strict=True):
        parts += [{"type": "text", "text": text}] * bool(text) + ([part_for(image)] if image else [])
    return _without_images(message) | {"content": parts}


def with_image_parts(message: Message) -> Message:
    """In transformers' form, once it has been through `with_pictures`."""
    return with_parts(message, lambda image: {"type": "image", "image": image})


def with_pictures(value: Any) -> Any:
    """A copy for the user's code, with a PIL object for each `Image`."""
    return converted(value, Image, cache(decode))


def with_written_marks(message: Message) -> Message:
    if IMAGES not in message:
        return message
    return _without_images(message) | {"content": message["content"].replace(MARK, WRITTEN_MARK)}


def openai_part(image: Image) -> Message:
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def data_url(image: Image) -> str:
    return f"data:image/{format_of(image)};base64,{base64.b64encode(image.data).decode()}"


def converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """A copy in which each `kind`, in lists and dicts at any depth, is converted."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        return {key: converted(item, kind, convert) for key, item in value.items()}
    return [converted(item, kind, convert) for item in value] if isinstance(value, list) else value


def _without_images(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != IMAGES}


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==", altchars=b"-_")
    except (binascii.Error, ValueError) as error:
        raise ValueError(f"the image is not valid base64: {error}") from None
