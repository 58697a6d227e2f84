"""Small prompts, files and templates."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from megatron_grpo.chat.codec import Codec
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import load_data
from megatron_grpo.records import Prompt

BOS, EOS = 0, 1
TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}[assistant]{{ mood }}{% endif %}"
)


def prompt(content):
    return Prompt(content, {}, "a.jsonl:7")


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows, **options):
    out = io.BytesIO()
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, out, **options)
    return out.getvalue()


def contents(prompts):
    return [prompt.content for prompt in prompts]


@pytest.fixture
def read(tmp_path):
    """Write a file and load it as data.train."""

    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_data(DataConfig(train=str(tmp_path / name), **settings), seed=0)

    return read


@pytest.fixture
def make_codec(tmp_path):
    """One token a byte. The tokenizer adds BOS and EOS, and the template adds BOS too."""

    def make(template=TEMPLATE, now=None, special_tokens=(), **settings):
        symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        special = [("<s>", BOS), ("</s>", EOS)]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=special)
        tokenizer.add_special_tokens(list(special_tokens))
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
        ).save_pretrained(tmp_path)
        return Codec(tmp_path, DataConfig(**settings), now)

    return make
