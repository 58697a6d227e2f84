"""Find out whether a sampler has the weights that it was sent.

Right after a sync it samples a few tokens, and the trainer scores them before it trains on. So both sides should have
the same weights at any lag, and nothing is needed of the sampler but to generate.
"""

from collections.abc import Callable, Sequence

import torch

from megatron_grpo.config import Config
from megatron_grpo.data import sample_seed
from megatron_grpo.engines.base import Engine, Probe
from megatron_grpo.errors import RunError
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Request, Row, Sampling

TokenScorer = Callable[[Sequence[Row]], list[torch.Tensor]]  # the trainer's log-probs of each row; collective

# Many short completions: a broken model soon repeats itself, and then any model can predict it.
_SAMPLES, _NEW_TOKENS, _PROMPT_TOKENS = 16, 4, 16
_CAP = 5  # one token counts for at most so many times the limit, as a rerouted token can be far off in a healthy run


class Prober:
    """On every rank, and collective."""

    def __init__(
        self, config: Config, ranks: Ranks, prompt_ids: list[int], stop_ids: frozenset[int], score_tokens: TokenScorer
    ) -> None:
        """Only the first rank needs the ids, which are those of a training prompt."""
        self._seed, self._ranks, self._score_tokens = config.seed, ranks, score_tokens
        self._prompt_ids = prompt_ids[-_PROMPT_TOKENS:]
        # At a low temperature, rounding errors would be magnified.
        self._sampling = Sampling(min(_NEW_TOKENS, config.rollout.max_new_tokens), 1.0, stop_ids)

    def take(self, engine: Engine | None, version: int) -> list[Probe]:
        probes = None
        if engine and self._ranks.is_first:
            seeds = (sample_seed(self._seed, version, sample, "probe") for sample in range(_SAMPLES))
            probes = engine.probe(
                [Request("the probe of the weights", self._prompt_ids, self._sampling, s) for s in seeds]
            )
        return self._ranks.from_first(probes)

    def check(self, probes: Sequence[Probe], version: int) -> None:
        rows = [Row.from_ids(probe.prompt_ids, done.ids) for probe in probes for done in probe.completions]
        expected = iter(self._score_tokens(rows))
        for probe in probes:
            gaps = torch.cat([next(expected) - torch.tensor(done.logprobs) for done in probe.completions]).abs()
            if gaps.clamp(max=_CAP * probe.max_gap).mean() > probe.max_gap:
                raise RunError(
                    f"{probe.sampler} does not compute what the trainer does from the weights of step {version}: "
                    f"their log-probs of fresh tokens differ by {gaps.mean():.2g} on average, and the limit is "
                    f"{probe.max_gap:g} (vllm.max_logprob_gap). It may have loaded them wrongly or not at all, or "
                    "serve another model"
                )
