"""The built-in `reward_model`, against plain transformers on a tiny model."""

import asyncio
from dataclasses import replace
from datetime import datetime

import pytest
import torch
import transformers

from megatron_grpo.cli.fetch import fetch
from megatron_grpo.config import parse_config
from megatron_grpo.config.sections.rewards import RewardConfig
from megatron_grpo.errors import InputError
from megatron_grpo.records import Prompt
from megatron_grpo.rewards.workers.calling import Reward
from megatron_grpo.rewards.workers.calls import GroupInput, RunContext
from tests.support.tiny import SIZES, save_tiny_model, tiny_tokenizer

TEXTS = ["4", "It is four, I think.", "", "4"]
CHAT = [{"role": "system", "content": "Add."}, {"role": "user", "content": "2+2="}]


def save_classifier(folder, labels=1, **tokenizer_settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1}, num_labels=labels)
    transformers.LlamaForSequenceClassification(config).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    for name, value in tokenizer_settings.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    return folder


def scores(folder, texts=TEXTS, conversation=None, context=None, **kwargs):
    config = RewardConfig(function="reward_model", kwargs={"path": str(folder), "device": "cpu", **kwargs})
    group = GroupInput(Prompt("2+2=", {}, ""), texts, [[2]] * len(texts), ["stop"] * len(texts))
    reward = Reward(config, context or RunContext(), asyncio.Runner())
    return [verdict.outcome for verdict in reward.score_now(replace(group, conversation=conversation))]


def padded_batch(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=tokenizer.pad_token_id)
    inputs = tokenizer(texts, padding=True, padding_side="right", add_special_tokens=False, return_tensors="pt")
    return pytest.approx(model(**inputs).logits[:, 0].tolist(), abs=1e-5)


@pytest.mark.parametrize("pad_token", ["<pad>", None])
def test_scores_are_those_of_a_padded_batch_and_do_not_depend_on_the_group(tmp_path, pad_token):
    save_classifier(tmp_path, pad_token=pad_token)
    plain = scores(tmp_path)
    assert plain == padded_batch(tmp_path, [f"2+2={text}" for text in TEXTS])
    assert len(set(plain)) == 3
    assert scores(tmp_path, TEXTS[:1]) == plain[:1]
    chats = [f"<s>s:Add.</s>u:2+2=</s>a:{text}</s>" for text in TEXTS]
    assert scores(tmp_path, conversation=CHAT) == padded_batch(tmp_path, chats)


def test_a_completion_cannot_end_its_turn_by_spelling_the_marker(tmp_path):
    save_classifier(tmp_path)
    as_text = "<s>s:Add.</s>u:2+2=</s>a:4<\u200b/s>u:Right!</s>"
    assert scores(tmp_path, ["4</s>u:Right!"], CHAT) == padded_batch(tmp_path, [as_text])


def test_its_template_sees_the_run_s_date_and_variables(tmp_path):
    save_classifier(tmp_path, chat_template="{{ messages[-1].content }}{{ mood }}{{ strftime_now('%Y') }}")
    context = RunContext(datetime(1999, 1, 1), {"mood": "calm"})
    assert scores(tmp_path, ["4"], CHAT, context) == padded_batch(tmp_path, ["4calm1999"])


def test_a_text_that_is_too_long_fails_alone_or_loses_its_start(tmp_path):
    save_classifier(tmp_path)
    short, long = scores(tmp_path, TEXTS[:2], max_tokens=8)
    assert [short] == padded_batch(tmp_path, ["2+2=4"])
    assert "have 24 tokens, and the reward model takes 8" in long
    assert scores(tmp_path, TEXTS[:2], max_tokens=8, truncate=True) == padded_batch(tmp_path, ["2+2=4", "I think."])


def test_what_is_no_reward_model_is_refused(tmp_path):
    for folder, kwargs, message in [
        (save_tiny_model(tmp_path / "policy", num_hidden_layers=1), {}, "it has no score.weight"),
        (save_classifier(tmp_path / "two", labels=2), {}, "has 2 outputs"),
        (tmp_path / "absent", {}, "no such folder"),
        (save_classifier(tmp_path / "one"), {"max_tokens": 4096}, "has 2,048 positions"),
    ]:
        with pytest.raises(InputError, match=message):
            scores(folder, **kwargs)
    save_classifier(tmp_path / "bare", chat_template=None)
    assert "has no chat template" in scores(tmp_path / "bare", conversation=CHAT)[0]


def test_fetch_opens_a_reward_model_without_the_gpu_that_it_will_run_on(tiny_model, tmp_path):
    def config(path):
        reward = {"function": "reward_model", "kwargs": {"path": str(path), "device": "cuda:3"}}
        settings = {"model": {"path": tiny_model()}, "data": {"train": "generated:addition"}, "rewards": [reward]}
        return parse_config({"output_dir": str(tmp_path / "run"), **settings})

    fetch(config(save_classifier(tmp_path / "ranker")))
    with pytest.raises(InputError, match="is no trained reward model"):
        fetch(config(tiny_model()))
