"""A run's `model/`, its `adapter/`, or both.

An extended run replaces its own files there, and leaves a user's where they are. Names start with the folder's.
"""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import measure
from megatron_grpo.config import Config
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
    """Writes on the first rank. `source` is the model that the run began with."""

    def __init__(self, run: RunFolder, source: ModelSource, config: Config, ledger: Ledger) -> None:
        self._run, self._source, self._source_name, self.ledger = run, source, config.model.path, ledger
        self._adapter_names = [f"adapter/{name}" for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if source.adapter]
        self._folders = [run.model] * config.writes_model + [run.adapter] * bool(source.adapter)
        self.main_folder = self._folders[0]

    def __str__(self) -> str:
        return f"{self.main_folder.name} is in " + ", and its adapter in ".join(map(str, self._folders))

    @property
    def step(self) -> int:
        """The step of the weights in its folders; 0 if there are none."""
        return self.ledger.model_step if self._weight_names() or self._present(self._adapter_names[1:]) else 0

    def is_whole(self) -> bool:
        try:
            paths = weight_files(self._run.model) if self._run.model in self._folders else []
        except InputError:  # its config or its index is gone
            return False
        return all(path.is_file() for path in (*paths, *(self._run.path / name for name in self._adapter_names)))

    def require_replaceable(self) -> None:
        for folder in self._folders:
            if folder.is_file() and not folder.is_symlink():
                raise InputError(f"{folder} is a file, where the run will write its {folder.name}; move it away")
        if self.ledger.model_is_listed and (foreign := self._unlisted(self._names_in_the_way(self._folders))):
            state = "is not as this run wrote it" if self.ledger.settings else "exists"
            raise InputError(
                f"{self._run.path / foreign[0]} {state}, and the run would replace it when it finishes; "
                "move it away, or choose another output_dir"
            )

    def write(
        self, buckets: Iterable[Bucket], factors: Mapping[str, torch.Tensor], dtype: torch.dtype, step: int
    ) -> None:
        """`factors` are the adapter's tensors. That goes first, so that a full disk or a time limit spares it."""
        run, source = self._run, self._source
        if adapter := source.adapter:
            read, lineage = factors.__getitem__, Lineage.of(source)
            with self._replacing(run.adapter, step) as draft:
                write_adapter(adapter, read, self._source_name, lineage, source.description, draft)
        if run.model not in self._folders:
            self._put_own_model_aside(Superseded(run.path))
            return
        with self._replacing(run.model, step) as draft:
            write_model(source, buckets, dtype, draft)
            if adapter:
                mark_merged(draft, lineage.origin, adapter, read)

    def go_back_to(self, step: int, superseded: Superseded) -> None:
        """Weights of a later step have no checkpoint, so they are the only copy."""
        if self.step > step:
            self._put_aside(self._names_in_the_way(self._folders), superseded, f"of step {self.step}")
            self._put_own_model_aside(superseded)
        if self.ledger.model_step > step:
            self._forget_weights(self._folders)
            self.ledger.model_step = 0

    @contextmanager
    def _replacing(self, folder: Path, step: int) -> Iterator[Path]:
        """Give a draft, whose files then take the place of the folder's."""
        run, ledger = self._run, self.ledger
        with durable.building(folder, durable.partial(folder)) as draft:
            yield draft
            names = self._names_in_the_way([folder])
            self._put_aside(self._unlisted(names), Superseded(run.path), "that the run cannot tell to be its own")
            written = {(f"{folder.name}/{name}", *measure(draft / name)) for name in durable.file_names(draft)}
            ledger.files |= written
            ledger.model_step = step
            ledger.model_is_listed |= folder == self.main_folder
            ledger.write(run.path)
            for name in names:
                (run.path / name).unlink(missing_ok=True)
            if folder.is_symlink():  # remove only the link, not its target
                folder.unlink()
            durable.publish_model_into(draft, folder)
        self._forget_weights([folder])
        ledger.files |= written
        ledger.write(run.path)

    def _put_own_model_aside(self, superseded: Superseded) -> None:
        """An earlier launch's model/ would be taken for this adapter's. One that a user has exported there stays."""
        names = self._names_in_the_way([self._run.model])
        if names and not self._unlisted(names):
            self._put_aside(names, superseded, "of an earlier launch")
            self._forget_weights([self._run.model])
            self.ledger.write(self._run.path)

    def _forget_weights(self, folders: list[Path]) -> None:
        """If they turn up here again, a user has put them back, and may have no other copy."""
        self.ledger.files = {
            entry
            for entry in self.ledger.files
            if not ((path := self._run.path / entry[0]).parent in folders and _WEIGHTS.fullmatch(path.name))
        }

    def _put_aside(self, names: list[str], superseded: Superseded, which: str) -> None:
        for name in names:
            superseded.move(self._run.path / name, name)
        for folder in dict.fromkeys(name.partition("/")[0] for name in names):
            logger.warning("the files in %s %s are now in %s", self._run.path / folder, which, superseded.path / folder)

    def _names_in_the_way(self, folders: list[Path]) -> list[str]:
        """The files that a new model has too, or that would be loaded in its place. config.json is the first."""
        described = [f"model/{name}" for name in description_files(self._source.description)]
        if self._source.adapter:
            described += [f"adapter/{name}" for name in (*tokenizer_files(self._source.description), ADAPTER_LINEAGE)]
        names = self._present([*described, *self._weight_names(), *self._adapter_names])
        real_folders = [folder.name for folder in folders if not folder.is_symlink()]
        return [name for name in names if name.partition("/")[0] in real_folders]

    def _weight_names(self) -> list[str]:
        return sorted(f"model/{path.name}" for path in self._run.model.glob("model*") if _WEIGHTS.fullmatch(path.name))

    def _present(self, names: list[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self._run.path / name)]

    def _unlisted(self, names: list[str]) -> list[str]:
        return [name for name in names if not self.ledger.lists(self._run.path, name)]
