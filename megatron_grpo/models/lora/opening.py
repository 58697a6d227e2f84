"""The adapter that a config asks for."""

from pathlib import Path

from megatron_grpo.config.sections.lora import ALL_LINEAR, LoraConfig
from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.lora.adapter import Adapter, LoraSize
from megatron_grpo.models.lora.peft_config import read_peft_config
from megatron_grpo.models.lora.peft_tensors import open_peft
from megatron_grpo.models.lora.projections import select
from megatron_grpo.models.storage.files import ADAPTER_CONFIG, locate_adapter


def open_adapter(lora: LoraConfig, path: str | None, model: Architecture, seed: int) -> Adapter:
    """Open the adapter at `path`, which is `lora.path` or its download, or without one make a new adapter."""
    if path:
        adapter = open_peft(folder := locate_adapter(path), model)
        _require_agreement(lora, adapter, folder)
        return adapter
    assert lora.rank
    size = LoraSize(lora.rank, lora.alpha or float(lora.rank))
    return Adapter(model, dict.fromkeys(select(model, lora.targets), size), seed=seed)


def _require_agreement(lora: LoraConfig, adapter: Adapter, folder: Path) -> None:
    theirs = read_peft_config(folder / ADAPTER_CONFIG)
    agrees = {
        "rank": lora.rank in (None, theirs.r),
        "alpha": lora.alpha in (None, theirs.lora_alpha),
        "targets": lora.targets == ALL_LINEAR or select(adapter.model, lora.targets) == list(adapter.sizes),
    }
    if differing := [f"lora.{key}" for key, same in agrees.items() if not same]:
        raise InputError(
            f"the adapter at lora.path brings its own rank ({theirs.r}), alpha ({theirs.lora_alpha:g}) and targets; "
            f"leave out {' and '.join(differing)}"
        )
