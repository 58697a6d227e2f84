"""Open a run's models on all ranks, and refuse settings that do not suit them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from megatron_grpo.chat.image_files import size_of
from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.chat.vocabulary import compare_turn_ends, require_same_vocabulary
from megatron_grpo.config import Config
from megatron_grpo.credit.teacher import TEACHER
from megatron_grpo.data import load_data
from megatron_grpo.errors import InputError
from megatron_grpo.migrations import is_merged_by_its_run
from megatron_grpo.models import ModelSource, open_model
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.lora.opening import open_adapter
from megatron_grpo.models.planning.fit import check_fit
from megatron_grpo.models.planning.memory import REFERENCE
from megatron_grpo.models.quantization import stored_quantization, with_quantization
from megatron_grpo.models.rope_scaling import with_rope_scaling
from megatron_grpo.models.source import audit_model
from megatron_grpo.models.storage.lineage import is_merged_into, other_base
from megatron_grpo.models.vision.tower import with_served_tower, with_trained_tower
from megatron_grpo.outputs.ledger import Ledger
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.rollout.task import Task
from megatron_grpo.session.adapter_tokenizer import with_adapters_tokenizer
from megatron_grpo.usercode.importing import require_keywords

Opened = TypeVar("Opened", ModelSource, Adapter)


def open_policy(config: Config, ranks: Ranks | None, weights: bool, audit: bool = True) -> ModelSource:
    """The model that is trained, with its adapter. Collective, if there are `ranks`."""
    source = _shared(ranks, config.model.path, lambda path: open_model(path, weights, audit=False))
    source = _as_the_policy(source, config)
    source = with_tower(source, config, weights and serves_images(config, source, ranks))
    if config.lora.is_on:
        lora, model = config.lora, source.architecture
        adapter = _shared(ranks, lora.path, lambda path: open_adapter(lora, path, model, config.seed))
        source = with_adapters_tokenizer(replace(source, adapter=adapter))
        if lora.path and (not ranks or ranks.is_first):
            _require_unmerged(source.home, adapter, lora.path)
            if warning := other_base(source, config.model.path):
                source = replace(source, adapter=replace(adapter, warnings=(*adapter.warnings, warning)))
    if audit and (not ranks or ranks.is_first):
        audit_model(source)
    return source


def with_tower(source: ModelSource, config: Config, is_served: bool) -> ModelSource:
    source = with_trained_tower(source) if config.model.vision == "trained" else source
    return with_served_tower(source) if is_served else source


def serves_images(config: Config, source: ModelSource, ranks: Ranks | None) -> bool:
    """Whether vLLM's servers need the tower. Without it they start sooner and have more room. Collective."""
    if config.engine != "vllm" or config.vllm.images is not None:
        return config.engine == "vllm" and bool(config.vllm.images)
    if not source.architecture.vision or config.model.vision == "trained":
        return bool(source.architecture.vision)
    has_images = False
    if not ranks or ranks.is_first:
        with suppress(InputError):  # `serve` may not see the data, and a run reports the error itself
            has_images = load_data(config.data, config.seed, for_sft=config.is_supervised).has_images
    return ranks.from_first(has_images) if ranks else has_images


def open_frozen(
    config: Config, student: ModelSource, ranks: Ranks | None, weights: bool, audit: bool = True
) -> dict[str, ModelSource]:
    """The models of `teacher.path` and `reference.path`, by their roles. Collective, if there are `ranks`."""
    paths, frozen = {TEACHER: config.teacher.path, REFERENCE: config.reference.path}, {}
    for role in filter(paths.get, paths):
        key = f"{role}.path"
        source = _shared(ranks, paths[role], partial(open_model, weights=weights, audit=False, key=key))
        is_base = paths[role] == config.model.path or source.folder.resolve() == student.home.resolve()
        frozen[role] = source = _as_the_policy(source, config) if is_base else _as_stored(source, config)
        if audit and (not ranks or ranks.is_first):
            audit_model(source)
            require_same_vocabulary(student.description, source.folder, key)
            if role == TEACHER:
                compare_turn_ends(student.description, source.folder)
        if role == REFERENCE and (theirs := source.architecture.vocab_size) < (ours := student.architecture.vocab_size):
            raise InputError(f"{key}: it has {theirs:,} embeddings, and the policy can sample {ours:,} tokens")
    return frozen


def check_settings(config: Config, source: ModelSource, frozen: Mapping[str, ModelSource]) -> None:
    check_fit(source.architecture, config.parallel, {role: each.architecture for role, each in frozen.items()})
    if config.model.vision == "trained" and config.lora.is_on:
        raise InputError("model.vision is trained, but with LoRA only the adapter is; set model.vision=frozen")
    if config.algorithm.router_aux_coef and not source.architecture.experts:
        raise InputError("algorithm.router_aux_coef is set, but the model has no experts")
    if config.algorithm.router_replay != "none" and not source.architecture.experts:
        raise InputError("algorithm.router_replay is set, but the model has no experts")
    if ":" in config.algorithm.objective:
        require_keywords(config.algorithm.objective, "logprobs", "old_logprobs", "advantages")
    if ":" in config.algorithm.advantage:
        require_keywords(config.algorithm.advantage, "rewards")
    starts = {"model.path": source.home, "lora.path": source.adapter.folder if source.adapter else None}
    starts |= {f"{role}.path": each.home for role, each in frozen.items()}
    results = [(config.output_dir / name).resolve() for name in ("model", "adapter")[: 1 + config.lora.is_on]]
    for key, folder in starts.items():
        paths = (folder, *folder.glob("*.safetensors")) if folder else ()  # which may be links
        if any(path.resolve().is_relative_to(result) for path in paths for result in results):
            raise InputError(f"{key} is where this run would write its result; choose another output_dir")


def check_contexts(frozen: Mapping[str, ModelSource], max_tokens: int) -> None:
    for role, source in frozen.items():
        if max_tokens > (context := source.architecture.max_positions):
            raise InputError(
                f"{role}.path: the {role}'s context is {context} tokens, and a row may have {max_tokens}; lower "
                "data.max_prompt_tokens or rollout.max_new_tokens or, with an agent, agent.max_context_tokens"
            )


def check_towers(frozen: Mapping[str, ModelSource], task: Task, config: Config) -> None:
    """Each model gets the policy's ids, and so must fill the same placeholders."""
    if not (frozen and task.data.has_images):
        return
    sets = (task.data.train, *task.data.eval.values())
    prompt = next(prompt for prompts in sets for prompt in prompts if prompt.images)
    size = size_of(prompt.images[0])
    own = task.codec.image_processor.expansion(size)
    for role, source in frozen.items():
        if not source.architecture.vision:
            raise InputError(f"{role}.path: {prompt.origin} has an image, but the {role} has no vision tower")
        other = ImageProcessor(source.description, config.data.processor_kwargs).expansion(size)
        if (sum(other.runs), other.grid) != (sum(own.runs), own.grid):
            raise InputError(
                f"{role}.path: the {role}'s processor lays out the image of {prompt.origin} in {sum(other.runs)} "
                f"placeholders, and the policy's in {sum(own.runs)}; both must cut images alike"
            )


def _as_the_policy(source: ModelSource, config: Config) -> ModelSource:
    return with_quantization(with_rope_scaling(source, config.model.rope_scaling), config.model.quantize)


def _as_stored(source: ModelSource, config: Config) -> ModelSource:
    """Beside a quantized policy, a model whose files are quantized stays so. Its values are the same either way."""
    is_kept = config.model.quantize != "none" and stored_quantization(source)
    return with_quantization(source, "stored") if is_kept else source


def _require_unmerged(model: Path, adapter: Adapter, path: str) -> None:
    ledger = Ledger.read(model.parent) if model.name == "model" else None
    if (ledger and is_merged_by_its_run(model, ledger.settings, path)) or is_merged_into(model, adapter):
        raise InputError(
            f"model.path: {model} has the adapter at lora.path merged in already, at this or another step of its "
            "training; set lora.path=null, or give its base model"
        )


def _shared(ranks: Ranks | None, name: Any, open_one: Callable[[Any], Opened]) -> Opened:
    """The first rank downloads alone. Others use its folder if they see it, and so do not all ask the hub."""
    if not ranks:
        return open_one(name)
    opened = open_one(name) if ranks.is_first else None
    folder: Path | None = ranks.from_first(opened.folder if opened else None)
    if opened:
        return opened
    try:
        return open_one(folder and str(folder))
    except InputError:  # a cache on each node
        return open_one(name)
