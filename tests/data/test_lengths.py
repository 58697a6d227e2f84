"""The codec, and the check on prompt lengths."""

import json
import re
from datetime import datetime

import pytest

from megatron_grpo.chat.codec import Codec
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import check_lengths, lengths
from megatron_grpo.errors import InputError
from tests.support.prompts import BOS, EOS, TEMPLATE, message, prompt


@pytest.mark.parametrize(
    ("content", "settings"), [("hi", {}), ("<s>hi", {}), ("hi", {"chat_template": True}), ([message("user", "hi")], {})]
)
def test_a_prompt_has_exactly_one_bos(make_codec, content, settings):
    ids = make_codec(**settings).encode(prompt(content))
    assert (ids[0], ids.count(BOS)) == (BOS, 1)
    assert ids[-1] != EOS


@pytest.mark.parametrize(
    ("settings", "content", "expected"),
    [
        ({}, "hi", "hi"),
        ({"chat_template": True, "chat_template_kwargs": {"mood": "!"}}, "hi", "<s>[user]hi</s>[assistant]!"),
        ({"chat_template": True, "chat_template_kwargs": {"chat_template": "({{ messages[0].content }})"}}, "a", "(a)"),
        ({"system_prompt": "S", "assistant_prefix": "So"}, "hi", "<s>[system]S</s>[user]hi</s>[assistant]So"),
        ({"system_prompt": "S"}, [message("system", "own")], "<s>[system]own</s>[assistant]"),
        ({}, [message("user", "hi"), message("assistant", "So")], "<s>[user]hi</s>[assistant]So"),
    ],
)
def test_rendering(make_codec, settings, content, expected):
    assert make_codec(**settings).render(prompt(content)) == expected


def test_a_template_sees_the_time_that_it_is_given(make_codec):
    template = "{{ strftime_now('%d %b %Y') }} {{ strftime_now('%-m') | int + 1 }} {{ messages[0].content }}"
    codec = make_codec(template, now=datetime(2024, 2, 29), chat_template=True)
    assert codec.render(prompt("hi")) == "29 Feb 2024 3 hi"


def test_template_problems_name_the_row(make_codec, tmp_path):
    with pytest.raises(InputError, match=r"^a.jsonl:7: .*has no chat template"):
        make_codec(template=None, system_prompt="S").encode(prompt("hi"))
    with pytest.raises(InputError, match=r"^a.jsonl:7: the chat template refuses this prompt: no tools"):
        make_codec().encode(prompt([message("tool", "x")]))
    with pytest.raises(InputError, match="has no tokenizer"):
        Codec(tmp_path / "nothing", DataConfig())


def test_ids_beyond_the_tokenizer_decode_to_nothing(make_codec):
    codec = make_codec()
    assert codec.decode([*codec.encode(prompt("a , b")), 300, EOS]) == "a , b"


def test_every_stated_eos_stops(make_codec, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "eos_token_id": 5}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    codec = make_codec()
    assert codec.stop_ids == {EOS, 2, 5, 7}
    assert codec.decode([20, 7]) == codec.decode([20]) != ""


def jsonl(contents):
    return "".join(json.dumps({"prompt": content}) + "\n" for content in contents)


def test_an_overlong_prompt_in_the_last_row_is_reported(read, make_codec, tmp_path):
    data, codec = read("a.jsonl", jsonl(["x" * 9] * 20 + ["x" * 10])), make_codec()
    with pytest.raises(InputError, match=rf"^{tmp_path}/a.jsonl:21: this prompt has 11 tokens.*drop_overlong"):
        check_lengths(data, codec, DataConfig(), 10)
    kept, longest = check_lengths(data, codec, DataConfig(drop_overlong=True, max_prompt_tokens=10), 100)
    assert (len(kept.train), longest) == (20, 10)
    assert kept.fingerprint != data.fingerprint
    with pytest.raises(InputError, match="No prompt fits"):
        check_lengths(data, codec, DataConfig(drop_overlong=True), 5)


def test_evaluation_sets_are_checked_too(read, make_codec, tmp_path):
    (tmp_path / "e.jsonl").write_text(jsonl(["a", "x" * 50]))
    data = read("a.jsonl", jsonl(["a"]), eval=str(tmp_path / "e.jsonl"))
    with pytest.raises(InputError, match=r"e.jsonl:2: .*the evaluation set eval: 1 of 2"):
        check_lengths(data, make_codec(), DataConfig(), 10)


def test_leaders_split_the_work_and_agree(read, make_codec):
    data, codec = read("a.jsonl", jsonl("x" * length for length in (3, 30, 5, 8, 40, 2, 50))), make_codec()
    config, parts = DataConfig(drop_overlong=True), []
    for leader in range(3):
        check_lengths(data, codec, config, 10, (leader, 3), lambda part: parts.append(part) or [part])
    assert [[row for row, _ in part[0].overlong] for part in parts] == [[6], [1, 4], []]
    kept, longest = check_lengths(data, codec, config, 10, (2, 3), lambda _: parts)
    assert ([len(row.content) for row in kept.train], longest) == ([3, 5, 8, 2], 9)


@pytest.mark.parametrize("template", [TEMPLATE, "{% for m in messages %}{{ m.content * 3 }}{% endfor %}"])
def test_a_large_set_gets_the_same_verdict_from_bounds(read, make_codec, monkeypatch, template):
    texts = [symbol * count for symbol in "xé漢" for count in range(1, 60, 4)]
    data = read("a.jsonl", jsonl([*texts, *([message("user", text)] for text in texts)]))
    codec, config = make_codec(template, system_prompt="S"), DataConfig(drop_overlong=True)
    exact, longest = check_lengths(data, codec, config, 100)
    monkeypatch.setattr(lengths, "_EXACT_ROWS", 0)
    bounded, bound = check_lengths(data, codec, config, 100)
    assert len(data.train) > len(exact.train)
    assert bounded.fingerprint == exact.fingerprint
    assert longest <= bound <= 100


def test_prompts_that_plainly_fit_are_not_tokenized(read, make_codec, monkeypatch):
    data, codec, seen = read("a.jsonl", jsonl(["short"] * 10_001 + ["x" * 95])), make_codec(), []
    encode = codec.encode_batch
    monkeypatch.setattr(codec, "encode_batch", lambda prompts: seen.extend(prompts) or encode(prompts))
    assert check_lengths(data, codec, DataConfig(), 100)[1] == 96
    assert len(seen) == 2  # one to measure the template, and the long one


@pytest.mark.parametrize(
    "text",
    [
        *("<think>1</think><answer>4</answer>", "[THINK]1[/THINK]4", "<tool_call>f</tool_call>", "<search>4</search>"),
        *("<|box_start|>4<|box_end|>", "<|search|>a<|code|>b<|result|>c<|final|>4", "<|plan|>a<|verdict|>4"),
    ],
)
def test_tags_stay_in_a_completion_though_they_are_special_tokens(make_codec, text):
    tags = re.findall(r"[<\[].*?[>\]]", text)
    codec = make_codec(special_tokens=tags)
    ids = codec.tokenizer.encode(text, add_special_tokens=False)
    assert set(codec.tokenizer.convert_tokens_to_ids(tags)) <= set(ids)
    assert codec.decode([*ids, EOS]) == text


def test_control_tokens_stay_out_of_a_completion(make_codec):
    controls = ["<|im_start|>", "[INST]", "[/INST]", "<start_of_turn>", "<unused7>", "<pad>", "<NEXT>"]
    controls += ["<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>", "<|end|>", "<|vision_start|>", "<|fim_pad|>"]
    codec = make_codec("{% for m in messages %}<NEXT>{{ m.content }}{% endfor %}", special_tokens=controls)
    assert codec.decode(codec.tokenizer.encode("4" + "".join(controls) + "2")) == "42"


def test_a_closing_tag_that_ends_the_completion_stays_in_it(make_codec, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 258}')
    codec = make_codec(special_tokens=["</answer>"])
    assert codec.decode([*codec.tokenizer.encode("4", add_special_tokens=False), 258]) == "4</answer>"


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", "GemmaTokenizer"])
def test_tokenizer_json_decides_the_ids_whatever_class_it_is_labelled(make_codec, tmp_path, label):
    text = "two  words, e\u0301\n"
    expected = make_codec().encode(prompt(text))
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": label}))
    codec = Codec(tmp_path, DataConfig())
    assert codec.encode(prompt(text)) == expected
    assert codec.decode(expected) == text


@pytest.mark.parametrize("exact_rows", [0, 10])
@pytest.mark.parametrize(("text", "prefix", "line"), [("b <new>", None, 2), ("b", "<new>", 1)])
def test_a_token_past_the_embedding_is_refused(read, make_codec, monkeypatch, exact_rows, text, prefix, line):
    monkeypatch.setattr(lengths, "_EXACT_ROWS", exact_rows)
    data, codec = read("a.jsonl", jsonl(["a", text])), make_codec(special_tokens=["<new>"], assistant_prefix=prefix)
    with pytest.raises(InputError, match=rf"a.jsonl:{line}: .*'<new>' \(id 258\), past the model's 258 embeddings"):
        check_lengths(data, codec, DataConfig(), 100, vocab_size=258)
    assert len(check_lengths(data, codec, DataConfig(), 100, vocab_size=259)[0].train) == 2


@pytest.mark.parametrize("content", ["x" * (5 << 20), [message("user", "é" * (1 << 20))] * 3], ids=["text", "chat"])
def test_a_huge_prompt_is_overlong_without_being_tokenized(read, make_codec, content):
    data, codec = read("a.jsonl", jsonl(["a", content])), make_codec()
    with pytest.raises(InputError, match=r"a.jsonl:2: this prompt is over the limit of 4 MiB"):
        check_lengths(data, codec, DataConfig(), 10**9)
    assert len(check_lengths(data, codec, DataConfig(drop_overlong=True), 100)[0].train) == 1


def test_a_refusal_does_not_wait_for_every_overlong_prompt(read, make_codec, monkeypatch):
    monkeypatch.setattr(lengths, "_PATIENCE", 50)
    with pytest.raises(InputError, match="at least 2 of 9"):
        check_lengths(read("a.jsonl", jsonl(["x" * 30] * 9)), make_codec(), DataConfig(), 10)
