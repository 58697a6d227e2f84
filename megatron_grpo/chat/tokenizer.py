"""A model folder's tokenizer, and the tokens that end a completion."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_grpo.errors import InputError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # takes seconds, so only when one is needed

    from megatron_grpo.chat.kimi_tokenizer import load_kimi_tokenizer

    # Without these files transformers builds an empty tokenizer, which encodes everything to nothing.
    if not (found := [name for name in _VOCABULARIES if (folder / name).is_file()]):
        raise InputError(f"{folder} has no tokenizer: found none of {', '.join(_VOCABULARIES)}")
    is_described = "tokenizer.json" in found
    try:
        if "tiktoken.model" in found:  # its class is in the folder's code
            return PreTrainedTokenizerFast.from_pretrained(folder) if is_described else load_kimi_tokenizer(folder)
        if is_described and _has_unknown_type(folder):
            return PreTrainedTokenizerFast.from_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if is_described and type(tokenizer) is not PreTrainedTokenizerFast:
            # A named class takes only the vocabulary from tokenizer.json, and splits text by rules of its own.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **tokenizer.special_tokens_map)
    except Exception as error:
        raise InputError(f"{folder}: cannot load the tokenizer: {error}") from error
    if not is_described and tokenizer.encode("a b") == tokenizer.encode("ab"):
        raise InputError(
            f"{folder}: as a {type(tokenizer).__name__}, this tokenizer loses spaces; "
            "correct tokenizer_class in tokenizer_config.json, or add the model's tokenizer.json"
        )
    return tokenizer


def _has_unknown_type(folder: Path) -> bool:
    """`AutoTokenizer` reads config.json too, and fails on Kimi's."""
    from transformers import CONFIG_MAPPING

    path = folder / "config.json"
    return path.is_file() and json.loads(path.read_bytes()).get("model_type") not in CONFIG_MAPPING


def read_stop_ids(folder: Path, tokenizer: Any) -> frozenset[int]:
    if not (ids := frozenset(_stated_eos_ids(folder, tokenizer.eos_token_id))):
        raise InputError(f"{folder}: neither the tokenizer nor config.json names an EOS token")
    return ids


def _stated_eos_ids(folder: Path, tokenizer_eos: int | None) -> Iterator[int]:
    stated: list[Any] = [tokenizer_eos]
    for path in (folder / "config.json", folder / "generation_config.json"):
        try:
            config = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise InputError(f"{path}: not valid JSON: {error}") from None
        stated += [part.get("eos_token_id") for part in (config, config.get("text_config") or {})]
    for value in stated:
        yield from (token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int))
