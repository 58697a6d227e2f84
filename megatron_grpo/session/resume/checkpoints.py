"""Move a run's state into and out of checkpoints."""

import logging
import threading
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from megatron_grpo.backend.state import State, load_state, state_to_save
from megatron_grpo.checkpoint.background import Background
from megatron_grpo.checkpoint.best import Best
from megatron_grpo.checkpoint.manifest import MODEL_FILES, PROMPTS, TENSORS, UNTRAINED, AdapterSizes, Manifest
from megatron_grpo.checkpoint.staging import Staging
from megatron_grpo.checkpoint.store import CheckpointStore, prune
from megatron_grpo.checkpoint.weights import SafeReader
from megatron_grpo.config import Config
from megatron_grpo.data.overlap import PromptHistory
from megatron_grpo.learner.learner import Learner
from megatron_grpo.models.storage.lineage import Lineage
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.parallel import heartbeat
from megatron_grpo.parallel.ranks import Channel, Ranks
from megatron_grpo.rollout.source import Position
from megatron_grpo.session.inputs import Inputs
from megatron_grpo.session.resume.changes import changed_settings, rollout_settings
from megatron_grpo.session.resume.identity import begins_stage, read_history
from megatron_grpo.session.resume.untrained_groups import read_ahead, write_ahead
from megatron_grpo.sync.folder import SHARD_BYTES, read_as_stored, write_description, write_safetensors

logger = logging.getLogger(__name__)


@dataclass
class Checkpoints:
    """Methods are collective, but for `mark_best` and `raise_if_failed`. Leaving its block waits for a save."""

    config: Config
    ranks: Ranks
    folder: RunFolder
    inputs: Inputs

    def __post_init__(self) -> None:
        self._channel = Channel(self.ranks)
        self._store = CheckpointStore(self.folder.checkpoints, self._channel)
        self._staging, self._background = Staging(self.ranks), Background("checkpoint")
        self._abandoned = threading.Event()
        self._found: tuple[Path, Manifest] | None = None
        self.newest_step = 0  # of a checkpoint that is on disk, or on its way there
        self._history, self._recorded_draws = PromptHistory(), 0  # on the first rank

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """An error in a later step does not cost the checkpoint. A second Ctrl-C does."""
        if isinstance(error, KeyboardInterrupt):
            self._abandoned.set()
            if self._channel.size > 1:  # its peers may be gone, and the process is about to end
                return
        self._background.join()
        if error is None:
            self.raise_if_failed()
            self._channel.close()

    def find_newest(self) -> tuple[Path, Manifest] | None:
        """The checkpoint that `restore` will load."""
        self._found = self._store.newest_whole()
        self.newest_step = self._found[1].step if self._found else 0
        return self._found

    def restore(self, learner: Learner, dtype: torch.dtype) -> Position:
        if self._found is None:
            return Position()
        path, manifest = self._found
        if self.ranks.is_first and PROMPTS in manifest.files:
            self._history, self._recorded_draws = read_history([self._found]), manifest.next_draw
        reader = SafeReader(path / TENSORS)
        moments = manifest.optimizer == self.config.optimizer.name == "adamw"
        load_state(learner.policy, reader, manifest.updates if moments else None)
        learner.nonfinite_in_a_row = manifest.nonfinite_in_a_row
        return self._restore_position(path, manifest, dtype)

    def prepare(self, step: int, learner: Learner) -> None:
        """After a launch's first step, once the optimizer has state: get host memory ready, if a save will use it."""
        settings = self.config.checkpoint
        steps_before_last = range(step, self.config.train.steps)
        periods = [period for period in (settings.every, settings.best and self.config.eval.every) if period]
        if settings.background and any(s % period == 0 for s in steps_before_last for period in periods):
            tensors = self._state(learner).tensors
            if self._staging.check_room_on_all_nodes(tensors):
                self._background.start(partial(self._staging.allocate, tensors))

    def save(
        self, step: int, learner: Learner, position: Position, dtype: torch.dtype, wait: bool, after: Future[None]
    ) -> None:
        """Returns once this rank's state is copied. With `wait`, it copies nothing and returns once all is on disk.

        Nothing is written until `after` has succeeded.
        """
        self._background.wait()
        self.newest_step, adapter = step, self.inputs.source.adapter
        origin = Lineage.of(self.inputs.source).origin if adapter and self.ranks.is_first else ""
        manifest = Manifest(
            step=step,
            next_draw=position.next_draw,
            untrained=position.untrained,
            first_draw=position.first_draw,
            optimizer=self.config.optimizer.name,
            updates=learner.policy.updates,
            nonfinite_in_a_row=learner.nonfinite_in_a_row,
            dtype=_name(dtype),
            layout=str(self.ranks.layout),
            identity=self.inputs.identity(step),
            config=self._settings(),
            began=self.inputs.began,
            sources=self.inputs.sources,
            adapter=AdapterSizes(sizes=dict(adapter.sizes), rslora=adapter.rslora, origin=origin) if adapter else None,
        )
        state = self._state(learner)
        copies = None if wait else self._staging.copy(state.tensors)
        if copies is None:
            self._write(manifest, state, position, dtype, after)
        else:
            self._background.start(partial(self._write, manifest, state.held_in(copies), position, dtype, after))

    def mark_best(self, best: Best) -> None:
        """On the first rank. The earlier best stays marked, and so is kept, until this one is whole and on disk."""

        def mark() -> None:
            best.write(self.folder.checkpoints)
            prune(self.folder.checkpoints, self.config.checkpoint.keep)

        self._background.follow_with(mark)

    def wait(self) -> None:
        self._background.wait()

    def raise_if_failed(self) -> None:
        self._background.raise_if_failed()

    def _state(self, learner: Learner) -> State:
        return state_to_save(learner.policy, moments=self.config.optimizer.name == "adamw")

    def _write(
        self, manifest: Manifest, state: State, position: Position, dtype: torch.dtype, after: Future[None]
    ) -> None:
        def on_tensor() -> None:
            heartbeat.beat()
            if self._abandoned.is_set():
                raise InterruptedError

        def fill(folder: Path) -> None:
            state.write(folder / TENSORS, self._channel.group, on_tensor)
            write_ahead(folder, manifest.step, position, self.ranks)
            if self.ranks.is_first:
                self._write_history(folder, position)
                source = self.inputs.source
                write_description(source.description, folder / MODEL_FILES, dtype)
                if not source.adapter and (untrained := source.constants | source.weights.carried):
                    write_safetensors(read_as_stored(untrained, SHARD_BYTES), folder / UNTRAINED)

        after.result()
        self._store.save(manifest, fill, self.config.checkpoint.keep)

    def _write_history(self, folder: Path, position: Position) -> None:
        if task := self.inputs.task:
            data, settings, first = task.data, self.config.data, position.first_draw
            draws = range(max(self._recorded_draws, first), position.next_draw)
            rows = (data.row_of(draw - first, self.config.seed, settings) for draw in draws)
            self._history = self._history.with_rows("drawn", settings.stage, data.train, rows)
            if settings.eval_split:
                held_out = data.eval["held_out"]
                self._history = self._history.with_rows("held_out", settings.stage, held_out, range(len(held_out)))
            self._recorded_draws = position.next_draw
        if self._history.keys:
            self._history.write(folder / PROMPTS)

    def _restore_position(self, path: Path, manifest: Manifest, dtype: torch.dtype) -> Position:
        if begins_stage(manifest.identity, self.config):  # what was drawn ahead is of the earlier data
            return Position(manifest.next_draw, first_draw=manifest.next_draw)
        ranks, position = self.ranks, read_ahead(path, manifest, self.ranks, self.inputs.source.architecture)
        held = sum(ranks.from_leaders(len(position.held)))
        failed = bool(ranks.max(any(episode.score.failures for group in position.held.values() for episode in group)))
        if ranks.from_first(ranks.is_first and held and self._are_stale(failed, manifest, dtype)):
            return replace(position, held={})
        if ranks.is_first and (missing := len(position.untrained) - held) and self.config.rollout.engine != "replay":
            logger.warning(
                "step %d was saved without %d unfinished group(s); they are drawn again, so this resume is not "
                "bit-equal to a run that never stopped",
                manifest.step,
                missing,
            )
        return position

    def _are_stale(self, has_failures: bool, manifest: Manifest, dtype: torch.dtype) -> bool:
        before = rollout_settings(manifest.config, has_failures) | manifest.sources
        before["dtype"] = manifest.dtype
        now = rollout_settings(self._settings(), has_failures) | self.inputs.sources | {"dtype": _name(dtype)}
        if change := next(changed_settings(before, now), None):
            logger.warning("the rollouts saved for step %d are drawn again, because of %s", manifest.step + 1, change)
        return change is not None

    def _settings(self) -> dict:
        return self.config.model_dump(mode="json")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
