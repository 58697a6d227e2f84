"""Find out whether a sampler has the weights that it was sent.

Right after a sync it samples a few tokens, and the trainer scores them before it trains on. So both sides should have
the same weights at any lag, and nothing is needed of the sampler but to generate.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from megatron_grpo.config import Config
from megatron_grpo.data import sample_seed
from megatron_grpo.engines.base import Engine, Probe
from megatron_grpo.errors import RunError
from megatron_grpo.records import Completion, Group, Request, Sample, Sampling, Score
from megatron_grpo.rollout.task import Task

TokenScorer = Callable[[Sequence[Group]], list[torch.Tensor]]  # the trainer's log-probs of each sample; collective

# Many short completions: a broken model soon repeats itself, and then any model can predict it.
_SAMPLES, _NEW_TOKENS, _PROMPT_TOKENS = 16, 4, 16
_CAP = 5  # one token counts for at most so many times the limit, as a rerouted token can be far off in a healthy run


def take_probes(engine: Engine, task: Task, config: Config, version: int) -> list[Probe]:
    prompt_ids = task.codec.encode(task.data.train[0])[-_PROMPT_TOKENS:]
    seeds = tuple(sample_seed(config.seed, version, sample, "probe") for sample in range(_SAMPLES))
    # At a low temperature, rounding errors would be magnified.
    sampling = Sampling(min(_NEW_TOKENS, config.rollout.max_new_tokens), 1.0, task.codec.stop_ids)
    return engine.probe(Request("the probe of the weights", prompt_ids, seeds), sampling)


def check_probes(probes: Sequence[Probe], score_tokens: TokenScorer, version: int) -> None:
    """Collective."""
    groups = [
        Group(np.array(probe.prompt_ids, np.int32), tuple(map(_as_sample, probe.completions))) for probe in probes
    ]
    expected = iter(score_tokens(groups))
    for probe in probes:
        gaps = torch.cat([next(expected) - torch.tensor(done.logprobs) for done in probe.completions]).abs()
        if gaps.clamp(max=_CAP * probe.max_gap).mean() > probe.max_gap:
            raise RunError(
                f"{probe.sampler} does not compute what the trainer does from the weights of step {version}: their "
                f"log-probs of fresh tokens differ by {gaps.mean():.2g} on average, and the limit is {probe.max_gap:g} "
                "(vllm.max_logprob_gap). It may have loaded them wrongly or not at all, or serve another model"
            )


def _as_sample(completion: Completion) -> Sample:
    return Sample(np.array(completion.ids, np.int32), np.ones(len(completion.ids), np.bool_), None, Score(None))
