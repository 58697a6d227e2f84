"""Everything that can be checked before weights load, and its fingerprints."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from megatron_grpo.checkpoint.manifest import newest_first, readable_checkpoints
from megatron_grpo.config import Config
from megatron_grpo.data.readers.sources import find_files
from megatron_grpo.errors import InputError
from megatron_grpo.models import ModelSource
from megatron_grpo.models.source import audit_model
from megatron_grpo.models.storage.fingerprints import adapter_identity, model_identity, tokenizer_identity
from megatron_grpo.outputs.best import check_best_metric
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.rollout.replay import RecordedStep, index_replay
from megatron_grpo.rollout.task import Task, open_task, run_length
from megatron_grpo.session.length import sized_by_epochs
from megatron_grpo.session.models import (
    check_context,
    check_settings,
    open_reference,
    open_student,
    open_teacher,
)
from megatron_grpo.session.resume.changes import code_sources
from megatron_grpo.session.resume.stages import read_history, stage_identity
from megatron_grpo.telemetry.loggers import require_loggers
from megatron_grpo.usercode.code_files import source_file
from megatron_grpo.usercode.passed_objects import find_object

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    config: Config  # with the steps that `train.epochs` comes to
    source: ModelSource
    teacher: ModelSource | None  # of `teacher.path`
    reference: ModelSource | None  # of `reference.path`
    task: Task | None  # on leaders, unless replaying
    recorded: list[RecordedStep]  # on the first rank, when replaying
    stage: dict[str, str]  # see `stage_identity`
    model_identity: dict[str, str]  # on the first rank
    sources: dict[str, str]  # on the first rank: see `Manifest.sources`
    began: datetime  # the run's date

    @property
    def stage_began(self) -> int:
        return int(self.stage.get("stage_began", 0))

    def identity(self, step: int) -> dict[str, str]:
        """On the first rank. A replay may gain later steps, so only those up to `step` count."""
        if self.task:
            return self.model_identity | self.stage | {"data": self.task.data.fingerprint}
        digests = "".join(recorded.digest for recorded in self.recorded[:step])
        return self.model_identity | {"replay": hashlib.sha256(digests.encode()).hexdigest()[:32]}


def open_inputs(config: Config, ranks: Ranks, stack: ExitStack, began: datetime) -> Inputs:
    for name in config.object_names:
        find_object(name)
    source = open_student(config, ranks, weights=False, audit=False)
    is_on_disk = ranks.is_first and source.has_weights
    if is_on_disk:
        _audit(source, config)
    teacher = open_teacher(config, source, ranks, weights=False)
    reference = open_reference(config, source, ranks, weights=False)
    check_settings(config, source, teacher, reference)
    if ranks.is_first:
        require_untouched_inputs(config, source)
    require_loggers(config)
    replay = config.rollout.engine == "replay"
    recorded = _index_replay(config, source, teacher) if replay and ranks.is_first else []
    task = _open_task(config, source, ranks, began, stack) if ranks.is_leader and not replay else None
    check_context("teacher", teacher, task.max_tokens if task else 0)
    check_context("reference", reference, task.max_tokens if task else 0)
    stage, prompts = ranks.from_first(
        (stage_identity(config), len(task.data.train) if task else 0) if ranks.is_first else None
    )
    config = _sized(config, task, prompts, stage)
    source = open_student(config, ranks, weights=True, audit=False)
    teacher = open_teacher(config, source, ranks, weights=True, audit=not (teacher and teacher.has_weights))
    reference = open_reference(config, source, ranks, weights=True, audit=not (reference and reference.has_weights))
    inputs = Inputs(config, source, teacher, reference, task, recorded, stage, {}, {}, began)
    if not ranks.is_first:
        return inputs
    if not is_on_disk:
        _audit(source, config)
    return _fingerprinted(inputs, config)


@contextmanager
def rehearse_inputs(config: Config) -> Iterator[Inputs]:
    """As `open_inputs`, for `check`: in one process, and without downloading weights."""
    folder = RunFolder(config.output_dir)
    began = folder.read_ledger().began
    source = open_student(config, None, weights=False, audit=False)
    _audit(source, config)
    teacher = open_teacher(config, source, None, weights=False)
    reference = open_reference(config, source, None, weights=False)
    check_settings(config, source, teacher, reference)
    require_untouched_inputs(config, source)
    require_loggers(config)
    with ExitStack() as stack:
        replay = config.rollout.engine == "replay"
        recorded = _index_replay(config, source, teacher) if replay else []
        task = None if replay else _open_task(config, source, None, began, stack)
        check_context("teacher", teacher, task.max_tokens if task else 0)
        check_context("reference", reference, task.max_tokens if task else 0)
        if task:
            check_best_metric(config, task.data.eval)
        stage = stage_identity(config)
        config = _sized(config, task, len(task.data.train) if task else 0, stage)
        inputs = Inputs(config, source, teacher, reference, task, recorded, stage, {}, {}, began)
        has_run = folder.read_status() or newest_first(folder.checkpoints)
        yield _fingerprinted(inputs, config) if has_run and source.has_weights else inputs


def _open_task(config: Config, source: ModelSource, ranks: Ranks | None, began: datetime, stack: ExitStack) -> Task:
    history = read_history(readable_checkpoints(RunFolder(config.output_dir).checkpoints))
    return stack.enter_context(open_task(config, source, ranks, began, history))


def _sized(config: Config, task: Task | None, prompts: int, stage: dict[str, str]) -> Config:
    began = int(stage.get("stage_began", 0))
    if config.rollout.engine != "replay":
        config = sized_by_epochs(config, prompts, began)
    if task:
        task.scorer.length = run_length(config, task.data, began)
    return config


def require_untouched_inputs(config: Config, source: ModelSource) -> None:
    folder = RunFolder(config.output_dir)
    for key, name in config.data.named_sources():
        folder.require_untouched(key, _files(name))
    if replay := config.rollout.replay_path:
        folder.require_untouched("rollout.replay_path", [replay])
    folder.require_untouched("rewards", filter(None, (source_file(reward.function) for reward in config.rewards)))
    folder.require_untouched("agent", filter(None, map(source_file, config.agent.import_paths.values())))
    folder.require_untouched("model.path", [source.folder])


def _index_replay(config: Config, source: ModelSource, teacher: ModelSource | None) -> list[RecordedStep]:
    return index_replay(config, source.architecture, teacher.architecture if teacher else None)


def _files(name: str) -> list[Path]:
    with suppress(InputError):  # not a file, or a mistake that loading reports
        return find_files(Path(name))
    return []


def _fingerprinted(inputs: Inputs, config: Config) -> Inputs:
    identity = model_identity(inputs.source)
    sources = {"the files at model.path": ", ".join(sorted(identity))} | (code_sources(config) if inputs.task else {})
    if inputs.source.adapter:
        identity["lora"] = adapter_identity(inputs.source.adapter)
        if folder := inputs.source.adapter.folder:
            identity["lora tokenizer"] = tokenizer_identity(folder)
    return replace(inputs, model_identity=identity, sources=sources)


def _audit(source: ModelSource, config: Config) -> None:
    """A run that an earlier version began may go on: to mend its model's config would change its identity."""
    try:
        audit_model(source)
    except InputError as error:
        if not newest_first(config.output_dir / "checkpoints"):
            raise
        logger.warning("the run goes on as it began, but a new one would be refused: %s", error)
