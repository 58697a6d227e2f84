import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from megatron_grpo.config.data import DataConfig
from megatron_grpo.data import Codec, load_data
from tests.data.samples import BOS, EOS, TEMPLATE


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
