"""Tokenizers with real chat templates, and a model that says what a test tells it to."""

import asyncio
import importlib.util
import re
import shutil
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from megatron_grpo.config import parse_config
from megatron_grpo.engines.loop import BackgroundLoop, together
from megatron_grpo.models import open_model
from megatron_grpo.records import Completion, Occasion, Request, Sampling
from megatron_grpo.rollout.task import open_task
from tests.support.recorded import merged, write_jsonl
from tests.support.tiny import SIZES

PROGRAMS = "tests.support.agents.programs"
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# Its calls are a list, it refuses a result that follows no call, and it shows the tools before the last question.
OLD_MISTRAL = (
    "<s>{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% if tools and m is sameas last %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}"
    "[INST] {{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}{% if not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
    "[TOOL_RESULTS] {{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.tool_calls %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}</s>"
    "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
# It shows no `tool_calls`, and expects them in the content.
OLD_GRANITE = (
    "{% if tools %}<|start|>tools {{ tools | tojson }} Begin a call with <|tool_call|><|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# A call's name is only in its id, which the result repeats.
KIMI = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}{{ {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'}.get(m.role, '<|im_system|>') }}"
    "{{ m.role }}<|im_middle|>{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
# Thinking and calls are in the content, and a result is a user's message.
SMOLLM3 = (
    "<|im_start|>system\nThink in <think></think>.{% if tools %}{{ tools }} Call in <tool_call></tool_call>.{% endif %}"
    "<|im_end|>\n{% for m in messages %}<|im_start|>{{ m.role | replace('tool', 'user') }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ENDS = ["<|return|>", "<|observation|>", "<｜end▁of▁sentence｜>", "<|im_end|>", "<|eot_id|>", "<|end|>", "</s>"]
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def save_chat_model(folder, template, **config):
    """A config and a tokenizer, without weights. `template` is a template's text, or the name of one of TRL's."""
    source = template if "{" in template else (TRL_TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    merges = [("t", "h"), ("th", "e"), ("i", "s")]
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = sorted({"<s>", "</s>", *re.findall(r"<[|｜][\w▁]+[|｜]>|\[/?[A-Z_]{4,}\]", source)})
    special += ["<|constrain|>"] * ("<|channel|>" in special)
    special += sorted(set(re.findall(r'<\|\w+>|<\w+\|>|<\|"\|>', source)))  # Gemma 4's
    backend.add_special_tokens(special)
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
    eos = next(token for token in _ENDS if token in special)
    stops = list(map(backend.token_to_id, [eos, "<|user|>"] if eos == "<|observation|>" else [eos]))  # GLM has both
    stops += [backend.token_to_id(token) for token in ("<turn|>", "<|tool_response>") if token in special]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=source
    ).save_pretrained(folder)
    sizes = SIZES | {"vocab_size": 400, "eos_token_id": stops, "max_position_embeddings": 16384}
    transformers.LlamaConfig(**sizes | config).save_pretrained(folder)
    return folder


def save_seeing_chat_model(folder, template, tiny_vision_model):
    """The same, with the config and the processor of a tiny Qwen3-VL."""
    save_chat_model(folder, template)
    source = Path(tiny_vision_model("qwen3_vl", vocab_size=400, max_position_embeddings=16384, eos_token_id=None))
    for name in ("config.json", "preprocessor_config.json", "processor_config.json"):
        shutil.copy(source / name, folder)
    return folder


class Script:
    """Answers with its replies in turn, and repeats the last; or with what a function makes of the prompt's text.

    Its ids are single characters, which the tokenizer would have merged: any text that is tokenized again shows.
    """

    def __init__(self, codec, *replies, seconds=0.0):
        self.codec, self.replies, self.seconds = codec, replies, seconds
        self.requests, self.completions = [], []

    async def __call__(self, request):
        reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        await asyncio.sleep(self.seconds)
        text = reply(self.codec.spell(request.prompt_ids)) if callable(reply) else reply
        stops = [text.index(stop) + len(stop) for stop in request.sampling.stop_texts if stop in text]
        ids = self.encode(text[: min(stops, default=None)])
        if not stops and request.sampling.stop_ids.isdisjoint(ids[-1:]):
            ids.append(self.codec.tokenizer.eos_token_id)
        kept = ids[: request.sampling.max_new_tokens]
        version = len(self.completions)
        self.completions.append(
            Completion(kept, [-0.5] * len(kept), "stop" if kept == ids else "length", [version] * len(kept))
        )
        return self.completions[-1]

    def encode(self, text):
        tokenizer = self.codec.tokenizer
        pieces = re.findall("|".join([*map(re.escape, tokenizer.get_added_vocab()), "."]), text, re.DOTALL)
        return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]

    @property
    def sampled(self):
        return [token for completion in self.completions for token in completion.ids]

    def seen(self, call=-1):
        return self.codec.spell(self.requests[call].prompt_ids)


def opening(codec, ids=(), seed=7, max_new_tokens=300):
    return Request("a test", list(ids), Sampling(max_new_tokens, 1.0, codec.stop_ids), seed)


def trained(attempt):
    return [token for row in attempt.rows for token in row.completion_ids[row.loss_mask].tolist()]


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def agent_config(folder, agent, rows=({"prompt": "What is it?"},), template="qwen2_5", context=16384, **sections):
    base = {
        "output_dir": str(folder / "run"),
        "model": {"path": str(save_chat_model(folder / "model", template, max_position_embeddings=context))},
        "data": {"train": write_jsonl(folder / "rows.jsonl", rows)},
        "agent": agent,
    }
    return merged(base, sections)


class Stage:
    """A task's real processes and endpoint, around a scripted model."""

    def __init__(self, task, loop):
        self.task, self.codec, self.loop = task, task.codec, loop

    @property
    def agent(self):
        return self.task.agents[None]

    async def episode(self, sample, row=0, **settings):
        """Its first role."""
        return (await self.roles(sample, row, **settings))[0]

    def roles(self, sample, row=0, **settings):
        ids, images = self.codec.encode_with_images(prompt := self.codec.with_read_images(self.task.data.train[row]))
        request = replace(opening(self.codec, ids, **settings), images=images)
        return self.agent.run(prompt, request, sample, Occasion(seed=request.seed))

    def play(self, *replies, row=0, seconds=0.0, **settings):
        script = Script(self.codec, *replies, seconds=seconds)
        return self.loop.run(self.episode(script, row, **settings)), script

    def play_all(self, episodes):
        return self.loop.run(together(episodes))


@contextmanager
def staged(*arguments, **sections):
    config = parse_config(agent_config(*arguments, **sections))
    with (
        open_task(config, open_model(config.model.path, weights=False), None) as task,
        closing(BackgroundLoop()) as loop,
    ):
        yield Stage(task, loop)
