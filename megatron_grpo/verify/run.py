"""Run the checks on every rank. The first rank also runs plain transformers, and compares."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_grpo.batching.tree import RowId
from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.config import Config
from megatron_grpo.credit.assignment import assign_credit
from megatron_grpo.credit.teacher import TEACHER
from megatron_grpo.errors import RunError, writing
from megatron_grpo.learner.dealing import distribute_groups
from megatron_grpo.learner.learner import Learner
from megatron_grpo.learner.update_batch import UpdateBatch
from megatron_grpo.models import ModelSource, open_model
from megatron_grpo.models.families import load_config
from megatron_grpo.models.planning.memory import REFERENCE
from megatron_grpo.models.quantization import with_quantization
from megatron_grpo.models.source import resolve_dtype
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.parallel.world import World
from megatron_grpo.records import Group
from megatron_grpo.session.assembly import Assembly
from megatron_grpo.session.models import check_settings, open_frozen, open_policy, serves_images, with_tower
from megatron_grpo.sync.buckets import Bucket
from megatron_grpo.verify import agent, subject
from megatron_grpo.verify.engine import check_agent, check_engine
from megatron_grpo.verify.findings import Finding, error_share, format_table, relative_error, worst_of
from megatron_grpo.verify.frozen import check_kl_reference, check_teacher
from megatron_grpo.verify.images import image_groups, takes_images
from megatron_grpo.verify.optimizer_step import step_errors
from megatron_grpo.verify.plain.imports import import_without_kernels
from megatron_grpo.verify.plain.model import PlainModel
from megatron_grpo.verify.plain.update import REFERENCE_SHIFT, PlainUpdate
from megatron_grpo.verify.prose import prose_groups
from megatron_grpo.verify.quantized import check_quantized_base, store_as
from megatron_grpo.verify.routing import record_routing, sampler_routing, share_that_differs
from megatron_grpo.verify.shrinking import random_adapter, write_shrunken_model

# By (dtype, full model). docs/normalisation.md has the errors measured without a fault, and with planted ones.
_LIMITS = {
    (torch.float32, False): 1e-4,
    (torch.float32, True): 2e-3,
    (torch.bfloat16, False): 0.12,
    (torch.bfloat16, True): 0.25,
}
_OF_A_TOTAL = 1 / 4  # its share of the limit: rounding errors average out in a total, and a wrong factor does not
_NEAR_MISS = 2  # times the limit. Beyond that, an error is not put down to rounding
_WEIGHT_CHANGE = 1.125  # so that an engine that keeps the weights it started with is caught
_SEEDS = {TEACHER: 1, REFERENCE: 2}  # of the shrunken models. The policy has 0
_BUCKET_BYTES = 1 << 27
_TILE_TOKENS = 16  # so that its short rows run in several tiles


def verify(config: Config, world: World, full: bool, tolerance: float | None) -> None:
    ranks = Ranks(world, Layout.resolve(config.parallel, world.size))
    dtype = resolve_dtype(config.model.dtype, ranks.device)
    limit = tolerance or _LIMITS[dtype, full]
    source, frozen = _open_models(config, ranks, full)
    adapter = source.adapter
    check_settings(config, source, frozen)
    real_folder, skipped = source.description, _why_no_engine(config, full)
    is_served = serves_images(config, source, ranks)
    images = (is_served or config.engine != "vllm") and takes_images(config, [source, *frozen.values()])
    pictured = image_groups(source, config.data.processor_kwargs) if images else []
    with ExitStack() as stack:
        if not full:
            shrunken = partial(_shrunken, config=config, dtype=dtype, images=images, stack=stack)
            source, frozen = shrunken(source, 0), {role: shrunken(each, _SEEDS[role]) for role, each in frozen.items()}
        source = with_tower(source, config, is_served)
        if adapter and not (full and adapter.stored):
            source = replace(source, adapter=random_adapter(adapter, source.architecture, source if full else None))
        config = _for_one_update(config, source)
        assembly = Assembly(config, source, ranks, stack)
        longest = max((len(row.prompt_ids) for row in subject.trained_rows(pictured).values()), default=0)
        longest += agent.MAX_TOKENS if config.agents else subject.MAX_TOKENS
        longest = min(longest, source.architecture.max_positions)
        serving = None if skipped else assembly.serving(longest, recovers=False)
        learner = assembly.learner(frozen)
        attempts = [
            _with_all_values(each, config, source) for each in _attempts(source, config, ranks, dtype, full, pictured)
        ]
        precision = torch.float32 if full else torch.float64
        sources = {"policy": source, **frozen} if ranks.is_first else {}
        plain_models = {
            role: PlainModel(each, dtype, precision, ranks.device, _processor(each, config) if images else None)
            for role, each in sources.items()
        }
        plain = plain_models.get("policy")

        with world.monitor.phase("train"):
            findings, gradient_errors = _check_update(learner, plain_models, attempts, config, limit)
        with world.monitor.phase("sync"):
            findings += check_quantized_base(learner.policy, source, _BUCKET_BYTES)
            findings += _check_weights(learner, plain, source, limit)
        if serving:
            serving.connect(learner.policy.weights, learner)
            findings += check_engine(serving, learner, plain, attempts[0], limit)
            if config.agents:
                findings += check_agent(serving, plain, real_folder, source, config, ranks, limit)
        with world.monitor.phase("comparison"):
            if ranks.is_first:
                size = "full" if full else f"shrunken to {len(source.architecture.layers)} layers"
                tower = f", with images through a {config.model.vision} tower" if images else ""
                print(f"{ranks.layout}; {dtype} on {ranks.device.type}; model {size}{tower}\n")
                _conclude(findings, gradient_errors, skipped)
        ranks.barrier()
    ranks.close()


def _open_models(config: Config, ranks: Ranks, full: bool) -> tuple[ModelSource, dict[str, ModelSource]]:
    """Without `with_tower`, which would import transformers' module for the family with its kernels."""
    model, vllm = config.model.model_copy(update={"vision": "frozen"}), config.vllm.model_copy(update={"images": False})
    source = open_policy(config.model_copy(update={"model": model, "vllm": vllm}), ranks, weights=full)
    frozen = open_frozen(config, source, ranks, weights=full)
    for each in (source, *frozen.values()):
        import_without_kernels(load_config(each.folder).model_type)
    return source, frozen


def _shrunken(
    source: ModelSource, seed: int, config: Config, dtype: torch.dtype, images: bool, stack: ExitStack
) -> ModelSource:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="megatron-grpo-verify-")))
    with writing(folder):
        write_shrunken_model(source, config.parallel, dtype, folder, seed, images)
        if source.quantize != "none":
            store_as(source, folder)
    return with_quantization(open_model(str(folder)), source.quantize)


def _processor(source: ModelSource, config: Config) -> ImageProcessor:
    return ImageProcessor(source.description, config.data.processor_kwargs)


def _conclude(findings: list[Finding], gradient_errors: dict[str, float], engine_skipped: str | None) -> None:
    print(format_table(findings, gradient_errors), flush=True)
    if engine_skipped:
        print(f"\nThe engine was not checked: {engine_skipped}.", flush=True)
    if failed := [finding.check for finding in findings if not finding.passed]:
        raise RunError(f"verify found a mismatch in: {', '.join(failed)}")


def _why_no_engine(config: Config, full: bool) -> str | None:
    if config.rollout.engine == "replay":
        return "replay has none"
    if not config.engine:
        return "SFT needs none, unless it evaluates with rewards"
    if config.rollout.engine == "vllm" and config.vllm.urls and not full:
        return "the servers at vllm.urls hold the real model, so that needs --full"
    return None


def _for_one_update(config: Config, source: ModelSource) -> Config:
    changes: dict[str, dict] = {
        "model": {"path": str(source.folder)},
        "rollout": {"max_new_tokens": subject.MAX_NEW_TOKENS, "lag": 0},
        "algorithm": {"updates_per_step": 1, "importance": "none"},
        "train": {
            "micro_batch_tokens": min(config.train.token_budget, subject.MICRO_BATCH_TOKENS),
            "tile_tokens": _TILE_TOKENS,
        },
    }
    sections = {key: getattr(config, key).model_copy(update=new) for key, new in changes.items()}
    return config.model_copy(update=sections | {"output_dir": config.output_dir / "verify"})  # for servers' logs


def _attempts(
    source: ModelSource, config: Config, ranks: Ranks, dtype: torch.dtype, full: bool, pictured: list[Group]
) -> list[list[Group]]:
    is_coarse, vocab_size = dtype == torch.bfloat16, source.architecture.vocab_size
    if full and is_coarse and (prose := prose_groups(source, config.data, ranks.layout.data, pictured)):
        return prose
    groups = subject.awkward_groups(vocab_size, ranks.layout.data)
    shifts = range(subject.ATTEMPTS if is_coarse else 1)
    return [subject.with_other_ids(groups, vocab_size, shift) + pictured for shift in shifts]


def _with_all_values(groups: list[Group], config: Config, source: ModelSource) -> list[Group]:
    if config.algorithm.turn_weight:
        groups = subject.with_random_calls(groups)
    if config.algorithm.router_replay == "sampler":
        groups = subject.with_random_routing(groups, source.architecture)
    return subject.with_random_teacher(groups) if config.teacher.urls else groups


class _Backward(NamedTuple):
    """A backward pass that has been compared. Only the first rank has findings and errors."""

    update_batch: UpdateBatch
    grad_norm: float
    routing: Mapping[RowId, torch.Tensor]
    findings: list[Finding]
    frozen_findings: list[Finding]
    gradient_errors: dict[str, float]


def _check_update(
    learner: Learner,
    plain_models: Mapping[str, PlainModel],
    attempts: Sequence[Sequence[Group]],
    config: Config,
    limit: float,
) -> tuple[list[Finding], dict[str, float]]:
    """`plain_models` has transformers' models by their roles, on the first rank.

    The `attempts` have the same shapes and other tokens. A fault shows in all of them, and unlucky rounding does not.
    """
    policy, replay = learner.policy, config.algorithm.router_replay
    for number, groups in enumerate(attempts, 1):
        done = _check_backward(learner, plain_models, groups, config, limit)
        failed = [each for each in done.findings if not each.passed]
        is_near_miss = bool(failed) and all(each.error <= _NEAR_MISS * each.limit for each in failed)
        if number == len(attempts) or not policy.ranks.from_first(is_near_miss):
            break
        if policy.ranks.is_first:
            errors = ", ".join(f"{each.check} {each.error:.1e}" for each in failed)
            print(
                f"Attempt {number} of {len(attempts)} is just over the limit ({errors}); trying the next.", flush=True
            )
            plain_models["policy"].scale_weights(1.0)  # drops its gradients
    update_batch = done.update_batch
    stepped = step_errors(policy, config.optimizer, done.grad_norm, update_batch.batches)
    # Under the sampler's routing the policy never gave what the reference does, which routes for itself.
    is_shared = config.algorithm.kl_coef and REFERENCE not in learner.frozen and replay != "sampler"
    drift = _reference_drift(learner, update_batch) if is_shared else None
    # The step has moved the routers far, so that they would now choose other experts.
    replayed = record_routing(policy, update_batch.batches) if replay != "none" else {}
    if not plain_models:
        return [], {}
    kept = sampler_routing(groups) if replay == "sampler" else done.routing
    return [
        *done.findings,
        *([Finding("router replay", share_that_differs(replayed, kept), 0.0, replay)] if replayed else []),
        worst_of("optimizer step", stepped, limit * _OF_A_TOTAL),
        *([Finding("KL reference", drift, limit * _OF_A_TOTAL, "after the step")] if drift is not None else []),
        *done.frozen_findings,
    ], done.gradient_errors


def _check_backward(
    learner: Learner, plain_models: Mapping[str, PlainModel], groups: Sequence[Group], config: Config, limit: float
) -> _Backward:
    policy, plain, kl_findings = learner.policy, plain_models.get("policy"), []
    rollouts = distribute_groups(groups, config, policy.ranks)
    (update_batch,) = learner.prepare(assign_credit(rollouts, config, learner.frozen), always_holds=True)
    refs = [tokens.ref for tokens in update_batch.tokens]
    if config.reference.path:
        kl_findings = check_kl_reference(
            learner.frozen[REFERENCE],
            plain_models.get(REFERENCE),
            config.temperature,
            groups,
            update_batch,
            limit,
        )
    if config.reference.path or (config.algorithm.kl_coef and config.algorithm.router_replay == "sampler"):
        # Between random models, or random routings, the KL term would drown the others.
        refs = policy.logprobs(update_batch.batches)
    for tokens, ref in zip(update_batch.tokens, refs, strict=True):
        tokens.ref = None if ref is None else ref + REFERENCE_SHIFT
    routing = record_routing(policy, update_batch.batches) if policy.model.experts else {}
    update = learner.backward(update_batch)
    teacher_logprobs, teacher_findings = check_teacher(
        learner.frozen.get(TEACHER), plain_models.get(TEACHER), groups, update_batch, limit
    )
    expected = PlainUpdate(plain, groups, config, routing, teacher_logprobs) if plain else None
    errors = _compare(
        policy.shapes, policy.gradients([0], _BUCKET_BYTES), expected.gradient_error if expected else None
    )
    if not expected:
        return _Backward(update_batch, update.grad_norm, routing, [], [], {})
    loss, norm, total_limit = expected.loss, expected.gradient_norm, limit * _OF_A_TOTAL
    findings = [
        # Advantages cancel, so the loss can lie near 0, where a relative error means nothing.
        Finding(
            "loss", abs(update.sums["loss"] - loss) / max(abs(loss), 0.1), total_limit, f"{update.sums['loss']:.6g}"
        ),
        Finding(
            "gradient norm", error_share(abs(update.grad_norm - norm), norm), total_limit, f"{update.grad_norm:.6g}"
        ),
        worst_of("gradients", errors, limit),
    ]
    if routing and config.algorithm.router_replay != "sampler":
        findings.append(Finding("routing", expected.routing_error(), total_limit))
    return _Backward(update_batch, update.grad_norm, routing, findings, kl_findings + teacher_findings, errors)


def _reference_drift(learner: Learner, update_batch: UpdateBatch) -> float:
    """With LoRA the reference shares the policy's weights. It must give what the policy gave before it moved."""
    pairs = zip(learner.reference_logprobs(update_batch.batches), update_batch.tokens, strict=True)
    gaps = [
        (ref - tokens.old).abs() for ref, tokens in pairs if ref is not None and tokens.old is not None and len(ref)
    ]
    return learner.policy.ranks.max(torch.cat(gaps).mean().nan_to_num(torch.inf).item() if gaps else 0.0)


@torch.no_grad()
def _check_weights(learner: Learner, plain: PlainModel | None, source: ModelSource, limit: float) -> list[Finding]:
    policy = learner.policy
    policy.load(source)  # undo the step
    for parameter in policy.parameters.values():
        parameter.mul_(_WEIGHT_CHANGE)
    policy.tower.forget()

    def error_of(name: str, tensor: torch.Tensor) -> float:
        assert plain
        return relative_error(tensor, plain.weight(name).float())

    if plain:
        plain.scale_weights(_WEIGHT_CHANGE)
    errors = _compare(policy.model.streamed(), policy.weights([0], _BUCKET_BYTES), error_of)
    rounding = limit / 16 if policy.adapter else 0.0  # of the merge
    return [worst_of("weight stream", errors, rounding)] if plain else []


def _compare(
    names: Iterable[str], buckets: Iterable[Bucket], error_of: Callable[[str, torch.Tensor], float] | None
) -> dict[str, float]:
    """Only the first rank gets buckets, and needs `error_of`."""
    errors = dict.fromkeys(names, float("inf"))  # stays so for a tensor that never arrives
    for bucket in buckets:
        assert error_of
        errors |= {name: error_of(name, tensor) for name, tensor in bucket.tensors().items()}
    return errors
