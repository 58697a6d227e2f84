"""Kimi's tokenizer, from its tiktoken.model. That holds only the ranks: the rest is in code, which we do not run."""

import ast
import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _CLITIC = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
_PATTERN = r"[\p{Han}]+|" + _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_RESERVED = 256  # the ids that follow the ranks
_SETTINGS = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template", "response_template")


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: str) -> dict[bytes, int]:
        """tiktoken's own reader caches by path, and so misses a change of the file."""
        lines = filter(None, map(bytes.split, Path(path).read_bytes().splitlines()))
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def load_kimi_tokenizer(folder: Path) -> Any:
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    is_kimis = "tokenization_kimi.TikTokenTokenizer" in str(config.get("auto_map"))
    code = folder / "tokenization_kimi.py"
    if not is_kimis or (code.is_file() and _stated_pattern(code) != _PATTERN):
        raise ValueError(
            "tiktoken.model does not say how text is split, and this one does not use Kimi K2's pattern; add a "
            "tokenizer.json, which transformers.integrations.tiktoken.convert_tiktoken_to_fast makes from the encoding"
        )
    backend = _Converter(str(folder / "tiktoken.model"), pattern=_PATTERN).converted()
    first, named = backend.get_vocab_size(), config.get("added_tokens_decoder", {})
    reserved = {str(index): {"content": f"<|reserved_token_{index}|>"} for index in range(first, first + _RESERVED)}
    if outside := named.keys() - reserved.keys():
        raise ValueError(f"the added token {min(outside)} is not among the {_RESERVED} ids after tiktoken.model's")
    tokens = (reserved | named).values()
    backend.add_tokens([AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in tokens])
    settings = {key: config[key] for key in _SETTINGS if key in config}
    if (template := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8")
    # from_pretrained would convert the file again, with another model's pattern.
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def _stated_pattern(code: Path) -> str:
    """The pattern that Kimi's code assigns as `pat_str = "|".join([...])`."""
    assignments = (node for node in ast.walk(ast.parse(code.read_bytes())) if isinstance(node, ast.Assign))
    nodes = (node for one in assignments if ast.unparse(one.targets[0]) == "pat_str" for node in ast.walk(one.value))
    return "|".join(str(node.value) for node in nodes if isinstance(node, ast.Constant) and node.value != "|")
