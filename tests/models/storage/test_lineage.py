"""An adapter meets the model and the tokenizer that it was trained with, and meets them once."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import megatron_grpo
from megatron_grpo.chat.codec import Codec
from megatron_grpo.cli.main import main
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.errors import InputError
from megatron_grpo.records import Prompt
from tests.support import oracle
from tests.support.adapters import adapter_for, changed, load, opened
from tests.support.recorded import read_jsonl
from tests.support.runs import train, write_config
from tests.support.tiny import EOS, SPECIAL_TOKENS, tiny_tokenizer

TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}>"


def export(run, folder, *flags):
    assert main(["export", str(run), str(folder), *flags]) == 0
    return str(folder)


def test_an_adapter_is_never_added_to_a_model_that_has_it(live, tiny_model, tmp_path, caplog):
    model, start = tiny_model("qwen3"), adapter_for(tiny_model("qwen3"))
    run = train(live(lora={"path": start}, train={"steps": 2}, checkpoint={"export_every": 1})).folder
    load(model, run / "adapter").save_pretrained(resaved := tmp_path / "resaved-adapter")
    oracle.load(exported := export(run, tmp_path / "export")).save_pretrained(tmp_path / "resaved")
    adapters = [
        shutil.copytree(start, tmp_path / "start"),
        shutil.copytree(run / "adapter", tmp_path / "last"),
        next(run.glob("exports/*1")),
        export(run, tmp_path / "master", "--adapter", "--dtype", "float32"),
        resaved,
    ]
    for merged in (exported, shutil.copytree(run / "model", tmp_path / "copy"), tmp_path / "resaved"):
        for adapter in adapters:
            with pytest.raises(InputError, match="merged in already"):
                opened(str(merged), path=str(adapter))

    second = train(live("second", model={"path": exported}, lora={"rank": 2}, train={"steps": 1})).folder
    opened(exported, path=str(second / "adapter"))
    opened(str(shutil.copytree(model, tmp_path / "moved")), path=str(run / "adapter"))
    assert "was trained on" not in caplog.text
    for adapter in (second / "adapter", start):
        with pytest.raises(InputError, match="merged in already"):
            opened(export(second, tmp_path / f"with-{Path(adapter).name}"), path=str(adapter))
    assert main(["check", write_config(live("third", lora={"path": str(second / "adapter")}))]) == 0
    assert f"the adapter was trained on {exported}, and model.path is {model}" in caplog.text


def test_an_adapter_that_names_another_base_of_the_same_shapes_is_remarked(tiny_model, tmp_path, caplog):
    model = str(shutil.copytree(tiny_model(), tmp_path / "Tiny-Instruct"))
    is_other = {
        "org/Tiny-Base": True,
        tiny_model(seed=1): True,
        "/gone/Tiny-Base": True,
        "org/Tiny-Instruct": False,
        "/gone/hub/models--org--Tiny-Instruct/snapshots/0a1b": False,
        tiny_model(): False,
        None: False,
    }
    for number, (name, expected) in enumerate(is_other.items()):
        caplog.clear()
        opened(model, path=changed(adapter_for(tiny_model()), tmp_path / str(number), base_model_name_or_path=name))
        assert (f"the adapter was trained on {name}, and model.path is {model}" in caplog.text) == expected, name


def with_tokenizer(adapter, folder):
    """It has a template of its own, and ends on the base's padding token."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = TEMPLATE, SPECIAL_TOKENS[0]
    tokenizer.save_pretrained(shutil.copytree(adapter, folder))
    return folder


@pytest.mark.parametrize("form", ["whole", "template alone", "no vocabulary", "template in tokenizer_config.json"])
def test_an_adapters_own_template_and_eos_are_used(tiny_model, tmp_path, form):
    folder = with_tokenizer(adapter_for(tiny_model()), tmp_path / "adapter")
    if form == "template alone":
        for path in folder.glob("tokenizer*"):
            path.unlink()
    elif form == "no vocabulary":
        (folder / "tokenizer.json").unlink()
        (folder / "added_tokens.json").write_text("{}")
    elif form != "whole":
        (folder / "chat_template.jinja").unlink()
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": TEMPLATE}))
    codec = Codec(opened(tiny_model(), path=str(folder)).description, DataConfig(chat_template=True))
    assert codec.render(Prompt("hi", {}, "")) == "[hi]>"
    assert codec.stop_ids == ({EOS} if form == "template alone" else {0, EOS})


def test_all_that_a_run_writes_has_its_adapters_tokenizer(live, tiny_model, prompts, tmp_path):
    start = with_tokenizer(adapter_for(tiny_model("qwen3")), tmp_path / "start")
    config = live(lora={"path": str(start)}, data={"chat_template": True, "eval": prompts}, train={"steps": 1})
    run = train(config)
    assert main(["eval", write_config(config), "--checkpoint", "latest"]) == 0
    for line in (*run.rollouts, *read_jsonl(next(run.folder.glob("eval/1/evaluations/*/*")))):
        assert tiny_tokenizer().decode(line["prompt_ids"]).endswith("]>")
    exports = export(run.folder, tmp_path / "model"), export(run.folder, tmp_path / "adapter", "--adapter")
    for folder in (run.folder / "model", run.folder / "adapter", *exports):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.chat_template, tokenizer.eos_token_id) == (TEMPLATE, 0)
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [0, EOS]

    (start / "chat_template.jinja").write_text(TEMPLATE + ">")
    with pytest.raises(InputError, match=r"chat template at lora\.path changed"):
        megatron_grpo.train(config | {"train": {"steps": 2}})
