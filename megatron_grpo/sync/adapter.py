"""An adapter on its way out: merged into a stream of the model's weights, or as a folder that PEFT loads."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from megatron_grpo.models.lora.adapter import Adapter, Read
from megatron_grpo.models.lora.peft_config import describe
from megatron_grpo.models.lora.peft_tensors import peft_tensors
from megatron_grpo.models.storage.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, copy_files, tokenizer_files
from megatron_grpo.models.storage.lineage import Lineage
from megatron_grpo.models.storage.tensor_files import save_tensors
from megatron_grpo.sync.buckets import Bucket
from megatron_grpo.sync.rounding import block_elements, round_stochastically


def merged(buckets: Iterable[Bucket], adapter: Adapter, read: Read) -> Iterator[Bucket]:
    """Add the adapter to each bucket in place. It works on whole tensors, so the layout does not matter."""
    for bucket in buckets:
        for name, tensor in bucket.tensors().items():
            if change := adapter.changes.get(name):
                left, right = (factor.to(tensor) for factor in change.factors(read))
                matrices = zip(tensor, left, right, strict=True) if tensor.ndim == 3 else [(tensor, left, right)]
                for expert, matrix in enumerate(matrices):
                    _add_product(*matrix, change.scale, f"{name} {expert}")
        yield bucket


def _add_product(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scale: float, seed: str) -> None:
    """Most of a young adapter's change is below half a step of bfloat16, so rounding to the nearest would drop it."""
    if weight.dtype != torch.bfloat16:
        weight.addmm_(left, right, alpha=scale)
        return
    rows, right = max(1, block_elements(weight.device) // weight.shape[1]), right.float()
    for number, (block, factor) in enumerate(zip(weight.split(rows), left.split(rows), strict=True)):
        exact = block.float().addmm_(factor.float(), right, alpha=scale)
        block.copy_(round_stochastically(exact, seed, number * rows * weight.shape[1]))


def write_adapter(
    adapter: Adapter, read: Read, base_model: str, lineage: Lineage, description: Path, folder: Path
) -> None:
    """Write a folder that PEFT loads, with the tokenizer of the folder `description`."""
    folder.mkdir(parents=True, exist_ok=True)
    copy_files(description, tokenizer_files(description), folder)
    lineage.write(folder)
    # PEFT skips tensors that are named for another class, so they are stored under each class's names.
    tensors = dict(each for trunk in adapter.model.names.modules for each in peft_tensors(adapter, read, trunk))
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(describe(adapter, base_model), indent=2))
