"""`exports/step-N/`, for `checkpoint.export_every`: the model or, with LoRA, the adapter alone."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from megatron_grpo.checkpoint import durable
from megatron_grpo.config import Config
from megatron_grpo.errors import InputError
from megatron_grpo.models import ModelSource
from megatron_grpo.models.storage.lineage import Lineage
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.outputs.ledger import Ledger
from megatron_grpo.sync.adapter import write_adapter
from megatron_grpo.sync.buckets import Bucket, on_host
from megatron_grpo.sync.folder import write_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exports:
    """Writes on the first rank. `source` is the model that the run began with."""

    config: Config
    run: RunFolder
    source: ModelSource
    ledger: Ledger

    def require_free(self, done: int) -> None:
        """Refuse to start if a folder that a step after `done` will write is taken."""
        if not (every := self.config.checkpoint.export_every):
            return
        for step, path in self.run.exports().items():
            if done < step <= self.config.train.steps and step % every == 0 and step not in self.ledger.exports:
                raise InputError(
                    f"{path} exists, and checkpoint.export_every would write there; "
                    "move it away, or choose another output_dir"
                )

    def write(self, step: int, buckets: Iterable[Bucket], dtype: torch.dtype) -> None:
        """With LoRA, `buckets` are the adapter's."""
        path = self.run.export_folder(step)
        with durable.building(path, durable.partial(path)) as draft:
            if adapter := self.source.adapter:
                base = self.config.model.path, Lineage.of(self.source), self.source.description
                write_adapter(adapter, on_host(buckets).__getitem__, *base, draft)
            else:
                write_model(self.source, buckets, dtype, draft)
            self.run.make_way(path)
            self.ledger.exports.add(step)
            self.ledger.write(self.run.path)
            durable.publish_folder(draft, path)
        logger.info("exported step %d to %s", step, path)
