"""Adapters that PEFT itself has made, and PEFT's float64 model as the reference."""

import functools
import json
import shutil
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_grpo.config import parse_config
from megatron_grpo.kernels.bitsandbytes import import_bitsandbytes
from megatron_grpo.session.models import open_policy
from tests.support import oracle
from tests.support.recorded import replay_config

import_bitsandbytes()  # before PEFT does, so that nothing asks the hub

WEIGHTS = "adapter_model.safetensors"

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
IDS = torch.arange(3, 250, 9)[None]


@functools.cache
def peft_adapter(model, options="{}"):
    """`options` are LoraConfig's, as JSON. The Bs are random, so that the adapter does something."""
    folder = Path(f"{model}-adapter-{abs(hash(options))}")
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | json.loads(options))
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(oracle.load(model).float(), config)
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name and "vision" not in name:
                parameter.data.normal_(0, 0.05)
        adapted.save_pretrained(folder)
    return str(folder)


def adapter_for(model, **options):
    return peft_adapter(str(model), json.dumps(options))


def load(model, adapter, builder=None):
    """It fails where PEFT would only warn, of an A or a B that the file lacks."""
    base = (
        oracle.load(model)
        if builder is None
        else builder.from_pretrained(model, dtype=torch.float64, experts_implementation="eager")
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).double().eval()


def by_file_name(tensors):
    return {name.replace(".default.", "."): tensor for name, tensor in tensors.items()}


@torch.no_grad()
def logit_gap(one, other):
    return (one(input_ids=IDS).logits - other(input_ids=IDS).logits).abs().max().item()


def with_tower(folder):
    return (
        transformers.AutoModelForImageTextToText if "vision_config" in Path(folder, "config.json").read_text() else None
    )


def opened(model, **lora):
    return open_policy(parse_config(replay_config(model, lora=lora)), None, weights=True)


def changed(adapter, folder, tensors=lambda tensors: tensors, **fields):
    shutil.copytree(adapter, folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    save_file({name: each.clone() for name, each in tensors(load_file(folder / WEIGHTS)).items()}, folder / WEIGHTS)
    return str(folder)
