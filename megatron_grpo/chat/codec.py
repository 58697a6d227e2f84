"""Between prompts and token ids, with the model's own tokenizer and chat template."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from megatron_grpo.chat.album import Album
from megatron_grpo.chat.control_tokens import control_ids, is_closing_tag
from megatron_grpo.chat.harmony import Harmony
from megatron_grpo.chat.image_parts import converted
from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.chat.template import ChatTemplate
from megatron_grpo.chat.tokenizer import load_tokenizer, read_stop_ids
from megatron_grpo.chat.tools import Tool, tools_of
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image, PlacedImage
from megatron_grpo.records import Message, Prompt, UnreadImage, as_messages


class Codec:
    """Only one thread at a time may use it."""

    def __init__(
        self,
        model_folder: Path,
        config: DataConfig,
        now: datetime | None = None,
        tools_for: Callable[[Prompt], list[Tool] | None] = tools_of,
        sees_images: bool = False,
    ) -> None:
        """`now` is the time that the chat template sees, so that a prompt stays the same for a whole run."""
        self.tools_for = tools_for
        self._folder, self._config = Path(model_folder), config
        self.tokenizer = load_tokenizer(self._folder)
        added = self.tokenizer.get_added_vocab()
        self.harmony = Harmony(added, self._plain_text) if Harmony.is_in(added) else None
        self.stop_ids = read_stop_ids(self._folder, self.tokenizer).union(self.harmony.stop_ids if self.harmony else ())
        self._bos: int | None = self.tokenizer.bos_token_id
        self._adds_bos = self.tokenizer("a")["input_ids"][:1] == [self._bos]
        self.sees_images, self.image_processor = sees_images, ImageProcessor(self._folder, config.processor_kwargs)
        processor = self.image_processor if sees_images else None
        self.template = ChatTemplate(self.tokenizer, config, now or datetime.now(), processor)
        self.warnings = self.template.warnings  # about the prompts rendered so far, by subject
        vocabulary = {index: token for token, index in self.tokenizer.get_vocab().items()}
        self._text_ids = vocabulary.keys() - control_ids(self.tokenizer, self.stop_ids, self.template.plain_chat())
        self.silent_stops = {index for index in self.stop_ids if not is_closing_tag(vocabulary.get(index, ""))}

    def render(self, prompt: Prompt) -> str:
        """The text that the model continues, with the chat template's mark for each image."""
        return self.album(prompt.images).with_marks(self._tagged(prompt))

    def album(self, images: Iterable[Image | UnreadImage] = ()) -> Album:
        return Album(self.image_processor, images)

    def with_read_images(self, prompt: Prompt) -> Prompt:
        """The prompt as it is drawn, with `Image`s that are known to decode. Any thread may call this."""
        images: dict[Image | UnreadImage, Image] = {}
        for number, given in enumerate(prompt.images, 1):
            try:
                images[given] = given if isinstance(given, Image) else Image.of(given.read())
                self.image_processor.prepare(images[given])
            except (OSError, InputError) as error:
                raise InputError(f"{prompt.origin}: image {number} ({given}): {error}") from error
        if not images:
            return prompt
        columns = converted(prompt.columns, UnreadImage, lambda each: images.get(each) or Image.of(each.read()))
        return replace(prompt, columns=columns, images=tuple(images[each] for each in prompt.images))

    def encode_with_images(self, prompt: Prompt) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """For a prompt whose images are read."""
        ids, album = self.encode(prompt), self.album(prompt.images)
        return ids, album.placed(album.keys(self._tagged(prompt), ids)) if prompt.images else ()

    def encode(self, prompt: Prompt) -> list[int]:
        return self.encode_batch([prompt])[0]

    def encode_batch(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        texts = list(map(self._expanded, prompts))
        # Special tokens are added here: the tokenizer would repeat a template's BOS, and some append an EOS.
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self._with_one_bos(ids, prompt) for ids, prompt in zip(batch["input_ids"], prompts, strict=True)]

    def decode(self, ids: Sequence[int]) -> str:
        """The text with tags such as <think>, but without control tokens or ids that the tokenizer lacks."""
        return self.harmony.text(ids) if self.harmony else self._plain_text(ids)

    def spell(self, ids: Sequence[int]) -> str:
        """The text with its control tokens."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def without_control_tokens(self, ids: Sequence[int]) -> list[int]:
        if len(ids) and int(ids[-1]) in self.silent_stops:
            ids = ids[:-1]  # a stop token is not always marked as special
        return [token for token in map(int, ids) if token in self._text_ids]

    def with_demonstration(self, prompt: Prompt) -> str | list[Message]:
        """The prompt and its completion, as one text or one conversation."""
        assert prompt.demonstration
        completion = prompt.demonstration.completion
        if isinstance(completion, str) and not self.is_chat(prompt):
            return f"{prompt.content}{completion}"
        replies = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        return self.template.messages([*as_messages(prompt.content), *replies], prompt.images)

    def is_chat(self, prompt: Prompt) -> bool:
        config = self._config
        is_plain = isinstance(prompt.content, str) and not prompt.images
        return not is_plain or config.chat_template or config.system_prompt is not None

    def _tagged(self, prompt: Prompt) -> str:
        if not self.is_chat(prompt):
            if tools_of(prompt):
                self.warnings.setdefault(
                    "plain tools",
                    f"{prompt.origin}: only a chat template shows a row's tools to the model; "
                    "set data.chat_template=true, or data.tools_key=null if they are only for rewards.",
                )
            return f"{prompt.content}{self._config.assistant_prefix or ''}"
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{prompt.origin}: the tokenizer in {self._folder} has no chat template, which message lists, "
                "data.system_prompt and data.chat_template need; use string prompts and data.prompt_template"
            )
        return self.template.render(prompt, self.tools_for(prompt))

    def _expanded(self, prompt: Prompt) -> str:
        text = self._tagged(prompt)
        try:
            return self.album(prompt.images).expanded(text)
        except InputError as error:
            raise InputError(f"{prompt.origin}: {error}") from error

    def _plain_text(self, ids: Sequence[int]) -> str:
        return self.spell(self.without_control_tokens(ids))

    def _with_one_bos(self, ids: list[int], prompt: Prompt) -> list[int]:
        if self._adds_bos and ids[:1] != [self._bos] and not self.is_chat(prompt):
            return [int(self._bos or 0), *ids]
        while ids[:2] == [self._bos, self._bos]:
            ids = ids[1:]
        return ids
