"""What the `eval` command does: evaluate `model.path` with any `lora.path`, or a checkpoint, and save the outcome."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import MODEL_FILES, PROMPTS, Manifest, readable_checkpoints
from megatron_grpo.checkpoint.weights import InCheckpoint, find_checkpoint, read_adapter, read_for_engine, read_verified
from megatron_grpo.config import Config, dump_config
from megatron_grpo.config.sections.lora import LoraConfig
from megatron_grpo.config.sections.training import ParallelConfig, ReferenceConfig
from megatron_grpo.credit.teacher import TEACHER, Teacher
from megatron_grpo.errors import InputError
from megatron_grpo.models import ModelSource
from megatron_grpo.models.source import resolve_dtype
from megatron_grpo.models.storage.fingerprints import model_identity
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.outputs.rollout_files import saving_completions
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.evaluation import Evaluator
from megatron_grpo.rollout.kept_groups import MeasureGroups
from megatron_grpo.rollout.task import open_task, run_length
from megatron_grpo.session.assembly import Assembly
from megatron_grpo.session.inputs import sized_by_epochs
from megatron_grpo.session.models import check_contexts, check_towers, open_frozen, open_policy
from megatron_grpo.session.resume.identity import read_history
from megatron_grpo.session.scorable import find_unscorable, with_loss_only_sets
from megatron_grpo.sync.buckets import Bucket, Form
from megatron_grpo.sync.folder import read_buckets

if TYPE_CHECKING:
    from megatron_grpo.backend.network import Network

logger = logging.getLogger(__name__)


def evaluate_without_trainer(given: Config, world: World, checkpoint: str | None) -> list[dict[str, Any]]:
    """Collective. `checkpoint` is a path, "best" or "latest"."""
    ranks = Ranks(world, Layout(data=world.size))  # under torchrun, every rank takes a share of the prompts
    # The run may be training meanwhile, and its servers read their weights from its folder.
    unused = {"parallel": ParallelConfig(), "reference": ReferenceConfig()}
    config = given.model_copy(update={"output_dir": given.output_dir / "eval", **unused})
    if checkpoint is None:
        source, step, began = open_policy(config, ranks, weights=True), 0, None
        history = read_history(readable_checkpoints(RunFolder(given.output_dir).checkpoints))
    else:
        path, manifest = ranks.from_first(_open_checkpoint(checkpoint, given.output_dir) if ranks.is_first else None)
        # The split of the config's stage, less what this checkpoint trained on. A later stage's draws are not in it.
        history = read_history([*readable_checkpoints(path.parent), (path, manifest)])
        history = history.with_drawn_by(read_history([(path, manifest)]))
        source, step, began = _open_base(config, ranks, manifest), manifest.step, manifest.began
        config = _with_the_runs_seeds(config, manifest)
        if adapter := read_adapter(path, manifest, source.architecture, torch.float32):
            source = replace(source, adapter=adapter, described_in=path / MODEL_FILES)
    dtype, frozen = resolve_dtype(config.model.dtype, world.device), open_frozen(config, source, ranks, weights=True)

    def weights(destinations: Sequence[int], bucket_bytes: int, by_stage: bool, form: Form) -> Iterator[Bucket]:
        if world.rank not in destinations:
            return iter(())
        if checkpoint is None or source.adapter:
            return read_buckets(source, dtype, world.device, bucket_bytes, form)
        return read_for_engine(path, source, dtype, world.device, bucket_bytes)

    with ExitStack() as stack:
        task = stack.enter_context(open_task(config, source, ranks, began, history))
        task = with_loss_only_sets(config, task, ranks.is_first)
        if ranks.is_first and (problem := next(find_unscorable(config, task, with_training=False), None)):
            raise InputError(problem)
        check_contexts(frozen, task.max_tokens)
        check_towers(frozen, task, config)
        if config.train.steps is None:
            task.scorer.length = run_length(sized_by_epochs(config, len(task.data.train), 0), task.data)
        is_unchecked = checkpoint is not None and config.data.eval_split and PROMPTS not in manifest.files
        if is_unchecked and ranks.is_first and manifest.identity.get("data") != task.data.fingerprint:
            logger.warning("the data or its split is not the run's, so held_out may have rows that it trained on")
        serving, runner = Assembly(config, source, ranks, stack).sampling(task) if config.engine else (None, None)
        if serving:
            serving.connect(weights)
        load = stack.enter_context(_loading(config, ranks, dtype)) if config.is_supervised or frozen else None
        trained = (
            source
            if checkpoint is None or source.adapter
            else InCheckpoint(source.folder, source.architecture, checkpoint=path)
        )

        def measure_at(temperature: float) -> MeasureGroups:
            teacher = Teacher(config, load(frozen[TEACHER]) if load else None)
            return partial(teacher.evaluate, temperature=temperature, ranks=ranks)

        made = _make_folder(config, ranks)
        folder, most_groups = RunFolder(made or config.output_dir), config.logging.eval_groups if made else 0
        saving = partial(saving_completions, folder, ranks, most_groups, step)
        policy = partial(load, trained) if load else None
        evaluator = Evaluator(
            config, ranks, task, serving, runner, step, saving, measure_at if config.teacher.is_on else None, policy
        )
        results = evaluator.run() or []
    if made and ranks.is_first:
        durable.write_bytes(made / "config.yaml", [dump_config(given).encode()])
        for result in results:
            folder.append("eval.jsonl", result)
        logger.info("the completions and results are in %s", made)
    return results


def _open_checkpoint(name: str, output_dir: Path) -> tuple[Path, Manifest]:
    path = find_checkpoint(output_dir if name in ("best", "latest") else Path(name).expanduser(), best=name == "best")
    logger.info("evaluating %s", path)
    return path, read_verified(path)


def _with_the_runs_seeds(config: Config, manifest: Manifest) -> Config:
    """With another seed, `eval_split` would hold out rows that the run trained on."""
    data = config.data.model_copy(update={"split_seed": manifest.config["data"].get("split_seed")})
    return config.model_copy(update={"seed": manifest.config["seed"], "data": data})


def _open_base(config: Config, ranks: Ranks, manifest: Manifest) -> ModelSource:
    """The model that the run began with. An engine starts from its folder, and an adapter is added to its weights."""
    trained = {key: manifest.config["model"][key] for key in ("vision", "quantize", "rope_scaling")}
    model = config.model.model_copy(update=trained)
    for key in ("quantize", "rope_scaling"):
        if ranks.is_first and trained[key] != getattr(config.model, key):
            logger.warning("the checkpoint is evaluated as it was trained, with model.%s=%s", key, trained[key])
    source = open_policy(
        config.model_copy(update={"lora": LoraConfig(), "model": model}), ranks, weights=True, audit=False
    )
    if ranks.is_first:
        identity = model_identity(source)
        if changed := [key for key, digest in identity.items() if manifest.identity.get(key, digest) != digest]:
            raise InputError(
                f"model.path: {config.model.path} differs in {', '.join(changed)} from the model that the "
                f"checkpoint's run began with, at {manifest.config['model']['path']}. Give that model, or evaluate "
                "the folder that `megatron-grpo export` makes"
            )
    return source


def _make_folder(config: Config, ranks: Ranks) -> Path | None:
    """The first free `eval/N/`, so that nothing is overwritten. None if nothing is to be saved, or can be."""
    folder = None
    if ranks.is_first and config.logging.eval_groups != 0:
        try:
            folder = _make_numbered(config.output_dir)
        except OSError as error:  # as with a colleague's run
            logger.warning("the completions are not saved: cannot write to %s: %s", config.output_dir, error.strerror)
    folder = ranks.from_first(folder)
    if folder and not all(ranks.gather(folder.is_dir())):
        if ranks.is_first:
            logger.warning("the completions are not saved: some ranks do not see %s", folder)
        return None
    return folder


def _make_numbered(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    numbers = count(1)
    while True:
        with suppress(FileExistsError):  # also if another job has just made it
            (folder := parent / str(next(numbers))).mkdir()
            return folder


@contextmanager
def _loading(config: Config, ranks: Ranks, dtype: torch.dtype) -> Iterator[Callable[[ModelSource], "Network"]]:
    """A model is loaded anew for each set, and so is off the device while a colocated server is awake."""
    # Megatron takes seconds to import, and only a local teacher and the loss of SFT need it.
    from megatron_grpo.backend.groups import megatron_groups
    from megatron_grpo.backend.network import Network

    with megatron_groups(ranks, 1):
        yield lambda source: Network(source, config, ranks, dtype)
