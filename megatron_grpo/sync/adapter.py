"""An adapter on its way out: merged into a stream of the model's weights, or as a folder that PEFT loads."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron_grpo.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from megatron_grpo.models.lora.adapter import Adapter, Read
from megatron_grpo.models.lora.peft_config import describe
from megatron_grpo.models.lora.peft_tensors import peft_tensors
from megatron_grpo.models.tensor_files import save_tensors
from megatron_grpo.sync.buckets import Bucket


def merged(buckets: Iterable[Bucket], adapter: Adapter, read: Read) -> Iterator[Bucket]:
    """In place. Each sum is rounded once, and so does not depend on the layout."""
    for bucket in buckets:
        for name, tensor in bucket.tensors().items():
            if change := adapter.changes.get(name):
                left, right = (factor.to(tensor) for factor in change.factors(read))
                (tensor.addmm_ if tensor.ndim == 2 else tensor.baddbmm_)(left, right, alpha=change.scale)
        yield bucket


def write_adapter(adapter: Adapter, read: Read, base_model: str, folder: Path) -> None:
    """PEFT skips tensors that are named for another class, so they are stored under each class's names."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = dict(each for trunk in adapter.model.names.modules for each in peft_tensors(adapter, read, trunk))
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(describe(adapter, base_model), indent=2))
