"""Decide where a launch starts, and tell the user what has changed. Only the first rank does this."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megatron_grpo.checkpoint.manifest import Manifest, readable_checkpoints
from megatron_grpo.config import Config, dump_config
from megatron_grpo.errors import InputError
from megatron_grpo.migrations import settings_without_ledger, upgrade_settings
from megatron_grpo.outputs.final_model import FinalModel
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.outputs.ledger import Superseded
from megatron_grpo.rollout.evaluation import is_evaluated
from megatron_grpo.session.inputs import Inputs
from megatron_grpo.session.resume.changes import changed_settings
from megatron_grpo.session.resume.identity import (
    check_resumed_data,
    require_last_stage_finished,
    require_same,
    require_same_tower,
)
from megatron_grpo.usercode.passed_objects import OBJECTS_NOTICE

logger = logging.getLogger(__name__)


@dataclass
class Start:
    """The caller must hold the folder's lock."""

    config: Config
    folder: RunFolder
    inputs: Inputs

    def __post_init__(self) -> None:
        self._status, self._ledger = self.folder.read_status(), self.folder.read_ledger()
        self._finished_at = self._status["step"] if self._status.get("state") == "finished" else 0
        self._settings = self.config.model_dump(mode="json")
        self._sets = list(self.inputs.task.data.eval) if self.inputs.task else []
        self.final_model = FinalModel(self.folder, self.inputs.source, self.config, self._ledger)

    def is_finished(self) -> bool:
        """If the run is finished, this logs that, and names the changed settings that no longer take effect."""
        folder, step = self.folder, self._finished_at
        if step:
            require_same(self._status["identity"], self.inputs.identity(step), folder.path, self._ledger.sources)
        if step < self.config.train.steps or not self.final_model.is_whole():
            return False
        logger.warning("the run in %s is already finished; its %s", folder.path, self.final_model)
        before = self._final_settings() | self._ledger.sources
        now = self._settings | self.inputs.sources
        del now["output_dir"]
        if changes := list(changed_settings(before, now)):
            logger.warning(
                "these changes were ignored; to train with them, raise train.steps above %d or choose another "
                "output_dir:%s",
                step,
                "".join(f"\n  {change}" for change in changes),
            )
        return True

    def check(self, found: tuple[Path, Manifest] | None, layout: str) -> None:
        """Refuse to go on from the checkpoint that was `found`, or from step 0, if that would be wrong or lose work."""
        folder, steps = self.folder, self.config.train.steps
        if found is None and (reached := self._finished_at or self.final_model.step):
            raise InputError(
                f"the run in {folder.path} finished at step {reached}, and has no checkpoint "
                "to continue from; choose another output_dir"
            )
        require_last_stage_finished(self.config, found[1] if found else None, self._status, self._ledger.settings)
        if found:
            path, manifest = found
            require_same(manifest.identity, self.inputs.identity(manifest.step), folder.path, manifest.sources)
            check_resumed_data(manifest, self.config)
            require_same_tower(manifest, self.config)
            if manifest.step > steps:
                raise InputError(
                    f"{path} is already past train.steps ({steps}); raise that, or choose another output_dir"
                )
            self._require_no_later_model(manifest.step)
        self.final_model.require_replaceable()
        folder.require_free(partial(self._files_to_write, found[1].step if found else 0))
        if found:
            logger.info("resuming from %s", path)
            before = manifest.config | manifest.sources | {"layout": manifest.layout}
            for change in changed_settings(before, self._settings | self.inputs.sources | {"layout": layout}):
                logger.warning("changed since the checkpoint: %s", change)

    def begin(self, step: int) -> None:
        """The first change to the folder, once nothing can refuse the launch any more."""
        if self.config.object_names:
            logger.warning("%s", OBJECTS_NOTICE)
        ledger, superseded = self._ledger, Superseded(self.folder.path)
        ledger.began, ledger.settings, ledger.sources = self.inputs.began, self._settings, self.inputs.sources
        self.final_model.go_back_to(step, superseded)
        self.folder.begin(step, dump_config(self.config), self._sets, ledger, superseded)

    def _files_to_write(self, start: int, step: int) -> Iterator[Path]:
        """The files of `step` that a launch writes if it goes on from `start`."""
        config, folder = self.config, self.folder
        if start < step <= config.train.steps:
            if config.logging.rollout_groups != 0:
                yield folder.rollouts_file(step)
            if step in config.logging.profile_steps:
                yield from folder.profile_file(step, 0).parent.glob(f"step-{step:06d}-rank-*")
        is_owed = start < step <= config.train.steps or (step == start and not folder.has_evaluation(step))
        if is_owed and config.logging.eval_groups != 0 and is_evaluated(step, config):
            yield from (folder.evaluation_file(name, step) for name in self._sets)

    def _require_no_later_model(self, step: int) -> None:
        """If its checkpoint was removed or is damaged, going back is meant: then `begin` puts the model aside."""
        model, later = self.final_model.main_folder, self.final_model.step
        if later > step and not self._final_settings().get("checkpoint", {}).get("every"):
            key = "model.path" if model == self.folder.model else "lora.path"
            raise InputError(
                f"{model} holds the weights of step {later}, but the newest checkpoint is of step {step}. To go on "
                f"from step {later}, start a run in another output_dir with that folder as {key}; to go back to "
                f"step {step}, move that folder away"
            )

    def _final_settings(self) -> dict[str, Any]:
        last = (
            each.config for _, each in readable_checkpoints(self.folder.checkpoints) if each.step == self._finished_at
        )
        return upgrade_settings(self._ledger.settings or settings_without_ledger(self.folder.path, last))
