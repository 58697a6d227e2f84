"""Stop strings are found as a completion grows, under byte-level and SentencePiece tokenizers."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from megatron_grpo.engines.embedded.stop_texts import StopTexts, StopTokens
from tests.support.tiny import tiny_tokenizer


def byte_fallback_tokenizer():
    """As Llama 2's, it strips a leading space, and garbles a whole run of bytes if one character is broken."""
    vocabulary = ["<s>", "</s>", "▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, byte_fallback_tokenizer])
@pytest.mark.parametrize("stop", ["b", " ab", "答案：", "🙂🙂", "</s>", "é<s>\n"])
def test_stop_texts_are_found_in_a_short_window(make_tokenizer, stop):
    tokenizer, lengths = make_tokenizer(), []
    ids = tokenizer.encode("a 答🙂é" * 40 + "答答答" + stop, add_special_tokens=False)
    ids[-1:-1] = [9999] * 30  # beyond the tokenizer, so they have no text
    decode = tokenizer.decode
    tokenizer.decode = lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options)
    finder = StopTexts(StopTokens(lambda: tokenizer, [stop]))
    assert [finder.completed_by(token) for token in ids] == [False] * (len(ids) - 1) + [True]
    assert max(lengths) <= 4 * (len(stop) + 2)


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, byte_fallback_tokenizer])
def test_most_tokens_need_no_decoding_and_no_stop_is_missed(make_tokenizer):
    tokenizer, draw, calls = make_tokenizer(), random.Random(0), []
    for stop in ("b ", " ", "ab", "é", "a\n"):
        tokens = StopTokens(lambda: tokenizer, [stop])
        for _ in range(20):
            ids = tokenizer.encode("".join(draw.choices("ab é\n", k=12)), add_special_tokens=False)
            finder, found = StopTexts(tokens), [stop in tokens.decode(ids[: n + 1]) for n in range(len(ids))]
            last = found.index(True) + 1 if any(found) else None
            assert [finder.completed_by(token) for token in ids[:last]] == found[:last]
    tokens.decode = calls.append
    assert not any(map(StopTexts(tokens).completed_by, tokenizer.encode("ab" * 9, add_special_tokens=False)))
    assert not calls


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, byte_fallback_tokenizer])
@pytest.mark.parametrize(
    ("completion", "stop", "stops"), [(" ", " ", True), (" ab", " ab", True), ("ab", " ab", False), ("b", "ab", False)]
)
def test_the_start_of_a_completion_is_read_as_it_follows_its_prompt(make_tokenizer, completion, stop, stops):
    tokenizer = make_tokenizer()
    ids = tokenizer.encode(completion, add_special_tokens=False)
    finder = StopTexts(StopTokens(lambda: tokenizer, [stop]))
    assert [finder.completed_by(token) for token in ids] == [False] * (len(ids) - 1) + [stops]
