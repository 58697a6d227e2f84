"""The built-in `reward_model`: a sequence classifier with one output, used as TRL uses it."""

import os
from typing import Any

import torch
import transformers

from megatron_grpo.chat.control_tokens import defused, is_tag
from megatron_grpo.chat.template import with_clock
from megatron_grpo.config.sections.rewards import RewardModelSettings
from megatron_grpo.errors import InputError
from megatron_grpo.records import Message
from megatron_grpo.rewards.workers.calls import RunContext
from megatron_grpo.usercode.failures import MisuseError

Text = str | list[Message]


class RewardModel:
    """Each text is a batch of its own with no padding, so its score does not depend on the others."""

    requirements = ()

    def __init__(self, settings: RewardModelSettings, context: RunContext) -> None:
        self._settings, self._context = settings, context
        self._model, self._tokenizer = _load(settings)
        config, tokenizer = self._model.config.get_text_config(), self._tokenizer
        # The model scores the last token that is not this one, so TRL's choice of it is part of the score.
        config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        config.use_cache, tokenizer.truncation_side = False, "left"
        positions = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
        if (settings.max_tokens or 0) > positions:
            raise InputError(f"max_tokens is {settings.max_tokens:,}, but {settings.path} has {positions:,} positions")
        self._max_tokens = settings.max_tokens or min(positions, tokenizer.model_max_length)
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._control_tokens = [text for text in special if not is_tag(text)]

    def __call__(self, prompts: list[Text], completions: list[Text]) -> list[float | MisuseError]:
        # A completion that spelled a turn marker could end its turn, and write a user's praise of itself.
        texts = list(map(self._render, prompts, defused(completions, self._control_tokens)))
        scores = {text: self._score(text) for text in dict.fromkeys(texts)}
        return [scores[text] for text in texts]

    def _render(self, prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return f"{prompt}{completion}"
        if not self._tokenizer.chat_template:
            raise MisuseError(f"the prompts are conversations, and {self._settings.path} has no chat template")
        template = with_clock(self._tokenizer.get_chat_template(), self._context.now)
        variables = {**self._context.chat_template_kwargs, "chat_template": template}
        return str(self._tokenizer.apply_chat_template(prompt + completion, tokenize=False, **variables))

    def _score(self, text: str) -> float | MisuseError:
        settings = self._settings
        limit = {"truncation": True, "max_length": self._max_tokens} if settings.truncate else {"verbose": False}
        inputs = self._tokenizer(text, add_special_tokens=settings.add_special_tokens, return_tensors="pt", **limit)
        if (tokens := inputs["input_ids"].shape[1]) > self._max_tokens:
            return MisuseError(
                f"prompt and completion have {tokens:,} tokens, and the reward model takes {self._max_tokens:,}; "
                "set truncate: true under its kwargs to score their end"
            )
        with torch.inference_mode():
            return float(self._model(**inputs.to(self._model.device)).logits[0, 0])


def _load(settings: RewardModelSettings) -> tuple[Any, Any]:
    path, device = settings.path, _device(settings.device)
    if os.path.isabs(path) and not os.path.isdir(path):
        raise InputError(f"the reward model {path}: no such folder")
    dtype = settings.dtype if settings.dtype != "auto" else "float32" if device.type == "cpu" else "bfloat16"
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            path, dtype=getattr(torch, dtype), trust_remote_code=False, output_loading_info=True
        )
        model.to(device)
    except Exception as error:  # transformers and the hub raise many kinds
        raise InputError(f"cannot load the reward model {path} on {device}: {error!s:.500}") from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{path} is no trained reward model: it has no {missing[0]}, so its scores would be random")
    if model.config.num_labels != 1:
        raise InputError(
            f"{path} has {model.config.num_labels} outputs, and a reward model has one; write a function that picks one"
        )
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # what transformers builds when it finds no files
        raise InputError(f"the reward model {path} has no tokenizer")
    return model, tokenizer


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    return torch.device(name if ":" in name else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
