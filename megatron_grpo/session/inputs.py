"""Everything that can be checked before weights load, and its fingerprints."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from fractions import Fraction
from pathlib import Path

from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.checkpoint.manifest import newest_first, readable_checkpoints
from megatron_grpo.config import Config
from megatron_grpo.data.readers.sources import find_files
from megatron_grpo.errors import InputError
from megatron_grpo.migrations import warn_of_newer_rule
from megatron_grpo.models import ModelSource
from megatron_grpo.models.planning.memory import Models
from megatron_grpo.models.source import audit_model
from megatron_grpo.models.storage.fingerprints import adapter_identity, model_identity, tokenizer_identity
from megatron_grpo.outputs.best import check_best_metric
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.rollout.replay import RecordedStep, index_replay
from megatron_grpo.rollout.task import Task, open_task, run_length
from megatron_grpo.session.models import check_contexts, check_settings, check_towers, open_frozen, open_policy
from megatron_grpo.session.resume.changes import code_sources
from megatron_grpo.session.resume.identity import read_history, stage_identity
from megatron_grpo.session.scorable import with_loss_only_sets
from megatron_grpo.telemetry.loggers import require_loggers
from megatron_grpo.usercode.code_files import source_file
from megatron_grpo.usercode.passed_objects import find_object


@dataclass(frozen=True)
class Inputs:
    config: Config  # with the steps that `train.epochs` comes to
    source: ModelSource
    frozen: dict[str, ModelSource]  # by role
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
    """Collective. Weights are downloaded only once all else has passed."""
    for name in config.object_names:
        find_object(name)
    described = _check_inputs(config, ranks, stack, began)
    is_audited = described.source.has_weights  # asked before the download, which fills the same folder
    config, source = described.config, open_policy(config, ranks, weights=True, audit=False)
    were_on_disk = all(each.has_weights for each in described.frozen.values())
    frozen = open_frozen(config, source, ranks, weights=True, audit=not ranks.from_first(were_on_disk))
    inputs = replace(described, source=source, frozen=frozen)
    if ranks.is_first and not is_audited:
        _audit(source, config)
    return _fingerprinted(inputs) if ranks.is_first else inputs


@contextmanager
def rehearse_inputs(config: Config) -> Iterator[Inputs]:
    """As `open_inputs`, for `check`: in one process, and without downloading weights."""
    folder = RunFolder(config.output_dir)
    with ExitStack() as stack:
        inputs = _check_inputs(config, None, stack, folder.read_ledger().began)
        has_run = folder.read_status() or newest_first(folder.checkpoints)
        yield _fingerprinted(inputs) if has_run and inputs.source.has_weights else inputs


def _check_inputs(config: Config, ranks: Ranks | None, stack: ExitStack, began: datetime) -> Inputs:
    is_first, is_leader = (ranks.is_first, ranks.is_leader) if ranks else (True, True)
    source = open_policy(config, ranks, weights=False, audit=False)
    if is_first and (source.has_weights or not ranks):  # a run audits it once its weights are there
        _audit(source, config)
    frozen = open_frozen(config, source, ranks, weights=False)
    check_settings(config, source, frozen)
    if is_first:
        _require_untouched_inputs(config, source)
    require_loggers(config.logging)
    task, recorded, replays = None, [], config.rollout.engine == "replay"
    if replays and is_first:
        processor = (
            ImageProcessor(source.description, config.data.processor_kwargs) if source.architecture.vision else None
        )
        recorded = index_replay(config, Models.of(source, frozen), processor)
    if is_leader and not replays:
        history = read_history(readable_checkpoints(RunFolder(config.output_dir).checkpoints))
        task = stack.enter_context(open_task(config, source, ranks, began, history))
        task = with_loss_only_sets(config, task, is_first)
        check_contexts(frozen, task.max_tokens)
        check_towers(frozen, task, config)
        if is_first:
            check_best_metric(config, task.data.eval, task.loss_only_sets)
    found = (stage_identity(config), len(task.data.train) if task else 0) if is_first else ({}, 0)
    stage, prompts = ranks.from_first(found) if ranks else found
    stage_began = int(stage.get("stage_began", 0))
    if not replays:
        config = sized_by_epochs(config, prompts, stage_began)
    if task:
        task.scorer.length = run_length(config, task.data, stage_began)
    return Inputs(config, source, frozen, task, recorded, stage, {}, {}, began)


def _require_untouched_inputs(config: Config, source: ModelSource) -> None:
    folder = RunFolder(config.output_dir)
    for key, name in config.data.named_sources():
        folder.require_untouched(key, _files(name))
    if replay := config.rollout.replay_path:
        folder.require_untouched("rollout.replay_path", [replay])
    folder.require_untouched("rewards", filter(None, (source_file(reward.function) for reward in config.rewards)))
    folder.require_untouched("agent", filter(None, map(source_file, config.agent_paths.values())))
    folder.require_untouched("model.path", [source.home])


def _files(name: str) -> list[Path]:
    with suppress(InputError):  # not a file, or a mistake that loading reports
        return find_files(Path(name))
    return []


def _fingerprinted(inputs: Inputs) -> Inputs:
    identity = model_identity(inputs.source)
    sources = {"the files at model.path": ", ".join(sorted(identity))} | (
        code_sources(inputs.config) if inputs.task else {}
    )
    if inputs.source.quantize != "none":
        identity["quantize"] = inputs.source.quantize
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
        warn_of_newer_rule(error)


def sized_by_epochs(config: Config, prompts: int, earlier_steps: int) -> Config:
    """`earlier_steps` were trained before this `data.stage` began."""
    epochs, given = config.train.epochs, config.train.steps
    if epochs is None:
        return config
    draws = Fraction(str(epochs)) * prompts  # in floats, 1.1 × 100 is above 110
    steps = earlier_steps + math.ceil(draws / config.rollout.prompts_per_step)
    if given not in (None, steps):  # a run's config.yaml has both
        raise InputError(
            f"train.epochs={epochs:g} comes to {steps:,} steps, but train.steps is {given:,}; "
            "set train.steps=null or train.epochs=null"
        )
    return config.model_copy(update={"train": config.train.model_copy(update={"steps": steps})})
