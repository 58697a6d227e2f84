"""From a config's `data` section to the training and evaluation sets."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from megatron_grpo.config.data import DataConfig, Sources
from megatron_grpo.data.latex import check_latex
from megatron_grpo.data.overlap import shared_rows
from megatron_grpo.data.prompt_format import PromptFormat
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.data.sampler import permutation
from megatron_grpo.data.sources import open_sources
from megatron_grpo.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    train: PromptSet
    eval: dict[str, PromptSet]
    # Where rows left `train` for repeating a held-out prompt: `train` with them still in.
    with_repeats: PromptSet | None = None

    @property
    def fingerprint(self) -> str:
        """A hash of the training rows, whatever files they came from.

        Repeats of held-out prompts count, so that a run that began by training on them can still resume.
        """
        return (self.with_repeats or self.train).fingerprint


def load_data(config: DataConfig, seed: int) -> Data:
    if not config.train:
        raise InputError("data.train is required")
    prompt_format = PromptFormat(config.prompt_key, config.prompt_template, config.tools_key)

    def read(sources: Sources) -> PromptSet:
        with suppress(MemoryError), _collector_paused():
            return PromptSet.read(open_sources(sources, prompt_format.columns), prompt_format)
        # Only here are the rows read so far freed.
        names = sources if isinstance(sources, str) else ", ".join(sources)
        raise InputError(f"{names}: the rows do not fit in the memory that this process may use")

    train = read(config.train)
    check_latex(config)
    named = config.eval if isinstance(config.eval, dict) else {"eval": config.eval}
    sets = {name: read(sources) for name, sources in named.items() if sources}
    if not config.eval_split:
        return Data(train, sets)
    if config.eval_split >= len(train):
        raise InputError(
            f"data.eval_split ({config.eval_split}) leaves nothing to train on: data.train has {len(train)} rows"
        )
    held_out = sorted(permutation(len(train), f"{seed}/split")[: config.eval_split].tolist())
    sets["held_out"], train = train.select(held_out), train.without(held_out)
    repeats = shared_rows(train, sets["held_out"], config.system_prompt)
    if len(repeats) == len(train):
        raise InputError(
            f"data.eval_split ({config.eval_split}) leaves nothing to train on: every other row of data.train repeats "
            "a held-out prompt. Lower it, or name an evaluation set in data.eval"
        )
    return Data(train.without(repeats), sets, train) if repeats else Data(train, sets)


def check_template_is_used(data: Data, config: DataConfig) -> None:
    if config.chat_template_kwargs and not config.chat_template and config.system_prompt is None:
        sets = {"data.train": data.train} | {f"the evaluation set {name}": rows for name, rows in data.eval.items()}
        for label, prompts in sets.items():
            if all(isinstance(content, str) for content in prompts.contents()):
                raise InputError(
                    f"data.chat_template_kwargs would have no effect on {label}, whose prompts are plain text; "
                    "set data.chat_template=true, or remove it"
                )


def warn_of_overlap(data: Data, config: DataConfig) -> None:
    if data.with_repeats and (count := len(data.with_repeats) - len(data.train)):
        logger.warning(
            "%s row(s) of data.train repeat a prompt that data.eval_split holds out, and are not trained on.",
            f"{count:,}",
        )
    for name, prompts in data.eval.items():
        is_split = name == "held_out" and config.eval_split
        if not is_split and (shared := shared_rows(prompts, data.train, config.system_prompt)):
            logger.warning(
                "%s: this prompt is also in data.train. Trained on in the evaluation set %s: %s of %s.",
                *(prompts[shared[0]].origin, name, f"{len(shared):,}", f"{len(prompts):,}"),
            )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and scanning millions of them again and again doubles the time to load."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
