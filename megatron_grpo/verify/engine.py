"""What the engine samples, beside plain transformers and beside the trainer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from megatron_grpo.config import Config
from megatron_grpo.engines.base import Engine, SampleError
from megatron_grpo.engines.loop import together
from megatron_grpo.errors import RunError
from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.learner.learner import Learner
from megatron_grpo.learner.scoring import score_tokens
from megatron_grpo.models import ModelSource
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Completion, Group, Request, Row, Sampling
from megatron_grpo.serving.service import Serving
from megatron_grpo.verify import agent
from megatron_grpo.verify.findings import Finding
from megatron_grpo.verify.plain.model import PlainModel, Trace
from megatron_grpo.verify.plain.update import completion_logprobs, routing_error

_SHARED_TOKENS = 300


@torch.no_grad()
def check_engine(
    serving: Serving,
    learner: Learner,
    plain: PlainModel | None,
    groups: Sequence[Group],
    limit: float,
) -> list[Finding]:
    config, ranks, engine = learner.config, learner.policy.ranks, serving.engine
    sampling = Sampling(8, config.rollout.temperature, frozenset())
    prompts = [group[0].rows[0].prompt_ids.tolist() for group in groups[:5]]
    if config.rollout.engine == "torch" and ranks.device.type == "cuda":  # so long that its rows read it together
        longest = learner.policy.model.max_positions - 2 * sampling.max_new_tokens - 1
        prompts.append(np.resize(np.concatenate(prompts), min(_SHARED_TOKENS, longest)).tolist())

    pictured = [row for group in groups if (row := group[0].rows[-1]).images]
    openings = [(ids, ()) for ids in prompts * 2] + [(row.prompt_ids.tolist(), row.images) for row in pictured]

    async def two_turns(engine: Engine, seed: int) -> list[tuple[Request, Completion]]:
        """The second goes on from the first, and so from the engine's prefix cache."""
        prompt, images = openings[seed]
        first = await engine.sample(opening := Request(f"verify episode {seed}", prompt, sampling, seed, images))
        later = replace(opening, prompt_ids=[*prompt, *first.ids, prompt[0]], seed=seed + 100)
        return [(opening, first), (later, await engine.sample(later))]

    with serving.sampling_at(version=1), ranks.monitor.phase("generate"):
        local_episodes = None
        if engine:
            try:
                local_episodes = engine.loop.run(together(two_turns(engine, i) for i in range(len(openings))))
            except SampleError as error:
                raise RunError(str(error)) from error
        sampled = [turn for leader in ranks.from_leaders(local_episodes) for episode in leader for turn in episode]
    with ranks.monitor.phase("train"):
        agreement = _check_agreement(learner, sampled, limit)
    if not plain:
        return []
    traces = [Trace.of(asked.prompt_ids, done.ids, done.routing, asked.images) for asked, done in sampled]
    expected = completion_logprobs(plain, traces, [len(asked.prompt_ids) for asked, _ in sampled], sampling.temperature)
    gaps = expected - torch.tensor([logprob for _, done in sampled for logprob in done.logprobs])
    findings = [Finding("engine log-probs", gaps.abs().mean().item(), limit, config.rollout.engine), agreement]
    if config.algorithm.router_replay == "sampler":
        findings.append(Finding("engine routing", routing_error(traces), limit / 4))
    return findings


@torch.no_grad()
def check_agent(
    serving: Serving,
    plain: PlainModel | None,
    real_folder: Path,
    source: ModelSource,
    config: Config,
    ranks: Ranks,
    limit: float,
) -> list[Finding]:
    sampling, engine = Sampling(8, config.rollout.temperature, frozenset()), serving.engine
    with serving.sampling_at(version=1), ranks.monitor.phase("generate"):
        local_conversations = (
            agent.converse(engine, real_folder, config.data, source.architecture.vocab_size, sampling)
            if engine
            else None
        )
        conversations = [each for leader in ranks.from_leaders(local_conversations) for each in leader]
    return agent.check_conversations(conversations, plain, sampling.temperature, limit) if plain else []


def _check_agreement(learner: Learner, sampled: Sequence[tuple[Request, Completion]], limit: float) -> Finding:
    """The trainer scores the sampled tokens in trees, as it would for `logprob_gap`. Collective."""
    rows = [replace(Row.from_ids(asked.prompt_ids, done.ids), images=asked.images) for asked, done in sampled]
    ours = torch.cat(score_tokens(learner.policy, learner.config, rows, learner.config.rollout.temperature))
    gaps = (ours - torch.tensor([logprob for _, done in sampled for logprob in done.logprobs])).abs()
    note = f"{int((gaps == 0).sum())} of {len(gaps)} bit for bit"
    if reason := _why_bits_may_differ(learner):
        return Finding("log-prob gap", gaps.mean().item(), limit, f"{note}; not all need be, {reason}")
    return Finding("log-prob gap", gaps.mean().item(), 0.0, note)


def _why_bits_may_differ(learner: Learner) -> str | None:
    config, model, device = learner.config, learner.policy.model, learner.policy.ranks.device
    dtype = learner.policy.settings.params_dtype
    reasons = {
        "with vLLM": config.rollout.engine != "torch",
        "in float32": dtype != torch.bfloat16,
        "with experts": model.experts,
        "with a delta net": model.state_bytes,
        "with TP": config.parallel.tensor > 1,
        "with Transformer Engine": "transformer_engine" in (config.model.layers, config.train.kernels),
        "without Triton": device.type == "cuda" and not choose_kernels(config.train.kernels, "cuda", dtype).is_triton,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
