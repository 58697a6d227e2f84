"""A run's `model/` and, with LoRA, its `adapter/`.

An extended run replaces its own files there, and leaves a user's where they are. Names start with the folder's.
"""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import measure
from megatron_grpo.errors import InputError
from megatron_grpo.models import ModelSource
from megatron_grpo.models.storage.files import (
    ADAPTER_CONFIG,
    ADAPTER_LINEAGE,
    ADAPTER_WEIGHTS,
    description_files,
    tokenizer_files,
    weight_files,
)
from megatron_grpo.models.storage.lineage import Lineage, mark_merged
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.outputs.ledger import Ledger, Superseded
from megatron_grpo.sync.adapter import write_adapter
from megatron_grpo.sync.buckets import Bucket
from megatron_grpo.sync.folder import write_model

logger = logging.getLogger(__name__)

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class FinalModel:
    """Writes on the first rank. `source` is the model that the run began with; the config calls it `source_name`."""

    def __init__(self, run: RunFolder, source: ModelSource, source_name: str, ledger: Ledger) -> None:
        self._run, self._source, self._source_name, self.ledger = run, source, source_name, ledger
        self._adapter_names = [f"adapter/{name}" for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if source.adapter]
        self._folders = [run.model, run.adapter] if source.adapter else [run.model]

    def __str__(self) -> str:
        return ", and its adapter in ".join(map(str, self._folders))

    @property
    def step(self) -> int:
        """The step of the weights in model/; 0 if there are none."""
        return self.ledger.model_step if self._weight_names() or self._present(self._adapter_names[1:]) else 0

    def is_whole(self) -> bool:
        try:
            paths = [*weight_files(self._run.model), *(self._run.path / name for name in self._adapter_names)]
        except InputError:  # its config or its index is gone
            return False
        return all(path.is_file() for path in paths)

    def require_replaceable(self) -> None:
        for folder in self._folders:
            if folder.is_file() and not folder.is_symlink():
                raise InputError(f"{folder} is a file, where the run will write its {folder.name}; move it away")
        if self.ledger.model_is_listed and (foreign := self._unlisted(self._names_in_the_way())):
            state = "is not as this run wrote it" if self.ledger.settings else "exists"
            raise InputError(
                f"{self._run.path / foreign[0]} {state}, and the run would replace it when it finishes; "
                "move it away, or choose another output_dir"
            )

    def write(
        self, buckets: Iterable[Bucket], factors: Mapping[str, torch.Tensor], dtype: torch.dtype, step: int
    ) -> None:
        """`factors` are the adapter's tensors."""
        run, ledger, source = self._run, self.ledger, self._source
        with ExitStack() as stack:
            drafts = {
                path: stack.enter_context(durable.building(path, durable.partial(path))) for path in self._folders
            }
            write_model(source, buckets, dtype, drafts[run.model])
            if adapter := source.adapter:
                read, lineage = factors.__getitem__, Lineage.of(source)
                write_adapter(adapter, read, self._source_name, lineage, source.description, drafts[run.adapter])
                mark_merged(drafts[run.model], lineage.origin, adapter, read)
            names = self._names_in_the_way()
            self._put_aside(self._unlisted(names), Superseded(run.path), "that the run cannot tell to be its own")
            written = {
                (f"{folder.name}/{name}", *measure(draft / name))
                for folder, draft in drafts.items()
                for name in durable.file_names(draft)
            }
            ledger.files |= written
            ledger.model_step, ledger.model_is_listed = step, True
            ledger.write(run.path)
            for name in names:
                (run.path / name).unlink(missing_ok=True)
            for folder, draft in drafts.items():
                if folder.is_symlink():  # remove only the link, not its target
                    folder.unlink()
                durable.publish_model_into(draft, folder)
        self._forget_weights()
        ledger.files |= written
        ledger.write(run.path)

    def go_back_to(self, step: int, superseded: Superseded) -> None:
        """Weights of a later step have no checkpoint, so they are the only copy."""
        if self.step > step:
            self._put_aside(self._names_in_the_way(), superseded, f"of step {self.step}")
        if self.ledger.model_step > step:
            self._forget_weights()
            self.ledger.model_step = 0

    def _forget_weights(self) -> None:
        """If they turn up here again, a user has put them back, and may have no other copy."""
        self.ledger.files = {entry for entry in self.ledger.files if not _WEIGHTS.fullmatch(Path(entry[0]).name)}

    def _put_aside(self, names: list[str], superseded: Superseded, which: str) -> None:
        for name in names:
            superseded.move(self._run.path / name, name)
        for folder in dict.fromkeys(name.partition("/")[0] for name in names):
            logger.warning("the files in %s %s are now in %s", self._run.path / folder, which, superseded.path / folder)

    def _names_in_the_way(self) -> list[str]:
        """The files that a new model has too, or that would be loaded in its place. config.json is the first."""
        described = [f"model/{name}" for name in description_files(self._source.description)]
        if self._source.adapter:
            described += [f"adapter/{name}" for name in (*tokenizer_files(self._source.description), ADAPTER_LINEAGE)]
        names = self._present([*described, *self._weight_names(), *self._adapter_names])
        return [name for name in names if not (self._run.path / name.partition("/")[0]).is_symlink()]

    def _weight_names(self) -> list[str]:
        return sorted(f"model/{path.name}" for path in self._run.model.glob("model*") if _WEIGHTS.fullmatch(path.name))

    def _present(self, names: list[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self._run.path / name)]

    def _unlisted(self, names: list[str]) -> list[str]:
        return [name for name in names if not self.ledger.lists(self._run.path, name)]
