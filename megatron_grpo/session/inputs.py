"""Everything that can be checked before weights load, and its fingerprints."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from megatron_grpo.checkpoint.manifest import newest_first
from megatron_grpo.config import Config
from megatron_grpo.data.sources import find_files
from megatron_grpo.errors import InputError
from megatron_grpo.import_path import require_keywords
from megatron_grpo.models import ModelSource, open_model
from megatron_grpo.models.fit import check_fit
from megatron_grpo.models.source import audit_model
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.rollout.replay import RecordedStep, index_replay
from megatron_grpo.rollout.task import Task, open_task
from megatron_grpo.session.changes import code_sources, source_file
from megatron_grpo.session.folder import RunFolder
from megatron_grpo.session.identity import model_identity
from megatron_grpo.telemetry.loggers import require_loggers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    source: ModelSource
    task: Task | None  # on leaders, unless replaying
    recorded: list[RecordedStep]  # on the first rank, when replaying
    model_identity: dict[str, str]  # on the first rank
    sources: dict[str, str]  # on the first rank: see `Manifest.sources`
    began: datetime  # the run's date

    def identity(self, step: int) -> dict[str, str]:
        """On the first rank. A replay may gain later steps, so only those up to `step` count."""
        if self.task:
            return self.model_identity | {"data": self.task.data.fingerprint}
        digests = "".join(recorded.digest for recorded in self.recorded[:step])
        return self.model_identity | {"replay": hashlib.sha256(digests.encode()).hexdigest()[:32]}


def open_inputs(config: Config, ranks: Ranks, stack: ExitStack, began: datetime) -> Inputs:
    source = open_shared_model(config, ranks, weights=False, audit=False)
    is_on_disk = ranks.is_first and source.has_weights
    if is_on_disk:
        _audit(source, config)
    check_settings(config, source)
    if ranks.is_first:
        require_untouched_inputs(config, source)
    require_loggers(config)
    replay = config.rollout.engine == "replay"
    recorded = index_replay(config, source.architecture) if replay and ranks.is_first else []
    task = stack.enter_context(open_task(config, source, ranks, began)) if ranks.is_leader and not replay else None
    source = open_shared_model(config, ranks, weights=True, audit=False)
    if not ranks.is_first:
        return Inputs(source, task, recorded, {}, {}, began)
    if not is_on_disk:
        _audit(source, config)
    return _fingerprinted(Inputs(source, task, recorded, {}, {}, began), config)


@contextmanager
def rehearse_inputs(config: Config) -> Iterator[Inputs]:
    """As `open_inputs`, for `check`: in one process, and without downloading weights."""
    folder = RunFolder(config.output_dir)
    began = folder.read_ledger().began
    source = open_model(config.model.path, weights=False, audit=False)
    _audit(source, config)
    check_settings(config, source)
    require_untouched_inputs(config, source)
    require_loggers(config)
    with ExitStack() as stack:
        replay = config.rollout.engine == "replay"
        recorded = index_replay(config, source.architecture) if replay else []
        task = None if replay else stack.enter_context(open_task(config, source, None, began))
        inputs = Inputs(source, task, recorded, {}, {}, began)
        has_run = folder.read_status() or newest_first(folder.checkpoints)
        yield _fingerprinted(inputs, config) if has_run and source.has_weights else inputs


def check_settings(config: Config, source: ModelSource) -> None:
    check_fit(source.architecture, config.parallel)
    if config.algorithm.router_aux_coef and not source.architecture.experts:
        raise InputError("algorithm.router_aux_coef is set, but the model has no experts")
    if config.algorithm.router_replay != "none" and not source.architecture.experts:
        raise InputError("algorithm.router_replay is set, but the model has no experts")
    if ":" in config.algorithm.objective:
        require_keywords(config.algorithm.objective, "logprobs", "old_logprobs", "advantages")
    if ":" in config.algorithm.advantage:
        require_keywords(config.algorithm.advantage, "rewards")
    result = (config.output_dir / "model").resolve()
    paths = (source.folder, *source.folder.glob("*.safetensors"))  # which may be links
    if any(path.resolve().is_relative_to(result) for path in paths):
        raise InputError("model.path is where this run would write its result; choose another output_dir")


def require_untouched_inputs(config: Config, source: ModelSource) -> None:
    folder, data = RunFolder(config.output_dir), config.data
    sets = data.eval.values() if isinstance(data.eval, dict) else [data.eval]
    for key, names in (("data.train", data.train), *(("data.eval", names) for names in sets)):
        for name in [names] if isinstance(names, str) else names or ():
            folder.require_untouched(key, _files(name))
    if replay := config.rollout.replay_path:
        folder.require_untouched("rollout.replay_path", [replay])
    folder.require_untouched("rewards", filter(None, (source_file(reward.function) for reward in config.rewards)))
    folder.require_untouched("agent", filter(None, map(source_file, config.agent.import_paths.values())))
    folder.require_untouched("model.path", [source.folder])


def open_shared_model(config: Config, ranks: Ranks, weights: bool, audit: bool = True) -> ModelSource:
    """The first rank downloads alone. Others use its folder if they see it, and so do not all ask the hub."""
    source = open_model(config.model.path, weights, audit) if ranks.is_first else None
    folder = ranks.from_first(source.folder if source else None)
    if source:
        return source
    try:
        return open_model(str(folder), weights, audit=False)
    except InputError:  # a cache on each node
        return open_model(config.model.path, weights, audit=False)


def _files(name: str) -> list[Path]:
    with suppress(InputError):  # not a file, or a mistake that loading reports
        return find_files(Path(name))
    return []


def _fingerprinted(inputs: Inputs, config: Config) -> Inputs:
    identity = model_identity(inputs.source)
    sources = {"the files at model.path": ", ".join(sorted(identity))} | (code_sources(config) if inputs.task else {})
    return replace(inputs, model_identity=identity, sources=sources)


def _audit(source: ModelSource, config: Config) -> None:
    """A run that an earlier version began may go on: to mend its model's config would change its identity."""
    try:
        audit_model(source)
    except InputError as error:
        if not newest_first(config.output_dir / "checkpoints"):
            raise
        logger.warning("the run goes on as it began, but a new one would be refused: %s", error)
