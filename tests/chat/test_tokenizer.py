"""Tokenizers and stop tokens, from folders that are laid out as the hub's are."""

import base64
import json
import random

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from megatron_grpo.chat.codec import Codec
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.errors import InputError
from tests.support.prompts import EOS, message, prompt

UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
SPLITS = [
    r"[\p{Han}]+",
    *(r"[^\r\n\p{L}\p{N}]?" + w + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for w in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")),
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
]
PIECES = [*"aAbB12   \n\r\t.。、漢字々のカーéǅ٣😀\u0301\u00a0\u3000", "'s", "'LL", "the", "The"]
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<|tool_call_begin|>", 254: "[UNK]", 255: "[PAD]"}
AUTO_MAP = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
NOT_TO_RUN = "raise SystemExit('this was run')\n"


def text(seed, length):
    return "".join(random.Random(seed).choices(PIECES, k=length))


def update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


@pytest.fixture(autouse=True)
def no_questions(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked a question"))


@pytest.fixture(scope="module")
def ranks():
    """Trained on text that is not split, so that a wrong split changes the ids."""
    return bpe_train(text(0, 3000), 600, r"[\s\S]+", visualise=None)


@pytest.fixture
def kimi(tmp_path, ranks):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {len(ranks) + at: {"content": token, "special": "tool" not in token} for at, token in NAMED.items()}
    update(
        tmp_path / "tokenizer_config.json",
        added_tokens_decoder=added,
        additional_special_tokens=["<|im_end|>"],
        tokenizer_class="TikTokenTokenizer",
        auto_map={"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        **{f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "unk", "pad")},
    )
    update(tmp_path / "config.json", model_type="kimi_k2", auto_map=AUTO_MAP, eos_token_id=len(ranks) + 2)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    (tmp_path / "tokenization_kimi.py").write_text(f"{NOT_TO_RUN}class T:\n    pat_str = '|'.join({SPLITS})\n")
    (tmp_path / "configuration_deepseek.py").write_text(NOT_TO_RUN)
    return tmp_path


@pytest.mark.parametrize("has_code", [True, False])
def test_kimis_ids_are_tiktokens(kimi, ranks, has_code):
    if not has_code:  # a download leaves it out
        (kimi / "tokenization_kimi.py").unlink()
    special = {NAMED.get(at, f"<|reserved_token_{len(ranks) + at}|>"): len(ranks) + at for at in range(256)}
    reference = tiktoken.Encoding("kimi", pat_str="|".join(SPLITS), mergeable_ranks=ranks, special_tokens=special)
    codec = Codec(kimi, DataConfig())
    for sample in [*(text(seed, 200) for seed in range(300)), " a ".join(special)]:
        ids = codec.encode(prompt(sample))
        assert (ids, codec.spell(ids)) == (reference.encode(sample, allowed_special="all"), sample)
    assert (len(codec.tokenizer), codec.stop_ids) == (reference.n_vocab, {special["[EOS]"], special["<|im_end|>"]})
    assert codec.render(prompt([message("user", "a")])) == "a<|im_end|>"
    assert codec.decode(list(special.values())) == "<|tool_call_begin|>"


def test_a_tiktoken_file_with_another_pattern_is_refused_until_it_has_a_tokenizer_json(kimi):
    converted = Codec(kimi, DataConfig()).tokenizer
    code = kimi / "tokenization_kimi.py"
    code.write_text(code.read_text().replace("{1,3}", ""))
    with pytest.raises(InputError, match=r"does not use Kimi K2's pattern; add a tokenizer\.json"):
        Codec(kimi, DataConfig())
    code.unlink()
    update(kimi / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_other.TikTokenTokenizer", None]})
    with pytest.raises(InputError, match="does not use Kimi K2's pattern"):
        Codec(kimi, DataConfig())
    converted.backend_tokenizer.save(str(kimi / "tokenizer.json"))
    assert Codec(kimi, DataConfig()).encode(prompt(text(1, 50))) == converted.encode(text(1, 50))


def test_an_added_token_outside_kimis_reserved_ids_is_refused(kimi):
    update(kimi / "tokenizer_config.json", added_tokens_decoder={"9000": {"content": "<new>"}})
    with pytest.raises(InputError, match="the added token 9000 is not among the 256 ids"):
        Codec(kimi, DataConfig())


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_a_configs_auto_map_asks_nothing_and_runs_nothing(make_codec, tmp_path, model_type):
    expected = make_codec().encode(prompt("a b"))
    update(tmp_path / "config.json", model_type=model_type, auto_map=AUTO_MAP)
    update(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    (tmp_path / "configuration_deepseek.py").write_text(NOT_TO_RUN)
    assert Codec(tmp_path, DataConfig()).encode(prompt("a b")) == expected


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
def test_a_text_configs_eos_stops(make_codec, tmp_path, model_type):
    update(tmp_path / "config.json", model_type=model_type, text_config={"eos_token_id": [5, 7]})
    assert make_codec().stop_ids == {EOS, 5, 7}
