"""From a config's `data` section to the training and evaluation sets."""

import gc
import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice

from megatron_grpo.config.sections.data import DataConfig, EvalSetConfig, Sources
from megatron_grpo.data.demonstration_format import DemonstrationFormat
from megatron_grpo.data.latex import check_latex
from megatron_grpo.data.overlap import PromptHistory, row_keys, shared_rows
from megatron_grpo.data.prompt_format import PromptFormat
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.data.readers.sources import open_sources
from megatron_grpo.data.row_images import RowImages
from megatron_grpo.data.sampler import Mixture, PromptSampler, permutation
from megatron_grpo.errors import InputError
from megatron_grpo.records import Prompt

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    train: PromptSet
    eval: dict[str, PromptSet]
    # Where rows left `train` for repeating a held-out prompt: `train` with them still in.
    with_repeats: PromptSet | None = None
    weights: dict[str, float] = field(default_factory=dict)  # of a mixture's sources

    def __post_init__(self) -> None:
        if empty := [name for name in self.weights if name not in self.train.spans]:
            raise InputError(
                f"data.mixture.{empty[0]}: no prompt is left to train on, as each is overlong or repeats a held-out one"
            )

    @property
    def fingerprint(self) -> str:
        """A hash of the training rows, whatever files they came from, and of a mixture's weights.

        Repeats of held-out prompts count, so that a run that began by training on them can still resume.
        """
        rows = self.with_repeats or self.train
        if not self.weights:
            return rows.fingerprint
        parts = [(name, weight, rows.select(rows.spans[name]).fingerprint) for name, weight in self.weights.items()]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    @property
    def has_images(self) -> bool:
        return any(prompts.has_images for prompts in (self.train, *self.eval.values()))

    def draw(self, number: int, seed: int, config: DataConfig) -> Prompt:
        return self.train[self.row_of(number, seed, config)]

    def row_of(self, number: int, seed: int, config: DataConfig) -> int:
        """The row of a draw, counted from the start of `data.stage`."""
        name, turn = Mixture(self.weights).turn(number) if self.weights else (None, number)
        rows = self.train.spans[name]
        stream = (f"/stage/{config.stage}" if config.stage > 1 else "") + (f"/source/{name}" if name else "")
        return rows[PromptSampler(len(rows), seed, config.shuffle, stream).row(turn)]


def load_data(
    config: DataConfig, seed: int, history: PromptHistory | None = None, for_sft: bool = False, sees_images: bool = True
) -> Data:
    images = RowImages(config.image_key, config.unseen_columns) if sees_images else None
    read = partial(_read, config, for_sft, images)
    if config.mixture:
        train = PromptSet.join([read(config.mixture[name].path, name) for name in config.weights])
    elif config.train:
        train = read(config.train, None)
    else:
        raise InputError("data.train is required")
    check_latex(config)
    sets = {name: read(own.path, name if config.mixture else None, own) for name, own in config.eval_sets.items()}
    if not config.eval_split:
        return Data(train, sets, weights=config.weights)
    history, seed = history or PromptHistory(), seed if config.split_seed is None else config.split_seed
    held_out = _choose_held_out(train, config.eval_split, seed, history.before("drawn", config.stage))
    sets["held_out"], train = train.select(held_out), train.without(held_out)
    repeats = shared_rows(train, sets["held_out"], config.system_prompt)
    if earlier := history.before("held_out", config.stage):
        repeats = list({*repeats, *(row for row in range(len(train)) if earlier.intersection(row_keys(train, row)))})
    if len(repeats) == len(train):
        raise InputError(
            f"data.eval_split ({config.eval_split}) leaves nothing to train on: every other row of data.train repeats "
            "a held-out prompt. Lower it, or name an evaluation set in data.eval"
        )
    return (
        Data(train.without(repeats), sets, train, config.weights)
        if repeats
        else Data(train, sets, None, config.weights)
    )


def _read(
    config: DataConfig,
    for_sft: bool,
    images: RowImages | None,
    sources: Sources,
    name: str | None,
    eval_set: EvalSetConfig | None = None,
) -> PromptSet:
    key, template = config.prompt_key, config.prompt_template
    for own in (config.mixture.get(name or ""), eval_set):
        if own and (own.prompt_key or own.prompt_template):
            key, template = own.prompt_key or key, own.prompt_template
    prompt_format = PromptFormat(key, template, config.tools_key, config.unseen_columns)
    if for_sft:
        prompt_format = DemonstrationFormat(prompt_format, config.completion_key)
    columns = [each.columns for each in prompt_format.choices()]
    with_images = {*images.columns, *chain(*columns)} if images else set()
    with suppress(MemoryError), _collector_paused():
        return PromptSet.read(open_sources(sources, *columns, with_images=with_images), prompt_format, name, images)
    # Only here are the rows read so far freed.
    names = sources if isinstance(sources, str) else ", ".join(sources)
    raise InputError(f"{names}: the rows do not fit in the memory that this process may use")


def _choose_held_out(train: PromptSet, count: int, seed: int, drawn: set[int]) -> list[int]:
    """Choose `count` rows of each source, among those that no earlier stage has `drawn`.

    A source's choice does not depend on the others.
    """
    chosen = []
    for name, rows in train.spans.items():
        key = f"data.mixture.{name}" if name else "data.train"
        if count >= len(rows):
            raise InputError(f"data.eval_split ({count}) leaves nothing to train on: {key} has {len(rows)} rows")
        shuffled = (rows[place] for place in permutation(len(rows), f"{seed}/split"))
        unseen = list(islice((row for row in shuffled if not drawn or drawn.isdisjoint(row_keys(train, row))), count))
        if len(unseen) < count:
            logger.warning("%s: %d row(s) are held out, as earlier stages trained on the rest", key, len(unseen))
        chosen += unseen
    if not chosen:
        raise InputError(
            "data.eval_split has no row to hold out, as earlier stages trained on all of them; "
            "set it to 0, and name an evaluation set in data.eval"
        )
    return sorted(chosen)


def check_template_is_used(data: Data, config: DataConfig) -> None:
    if config.chat_template_kwargs and not config.chat_template and config.system_prompt is None:
        sets = {"data.train": data.train} | {f"the evaluation set {name}": rows for name, rows in data.eval.items()}
        for label, prompts in sets.items():
            if all(isinstance(content, str) for content in prompts.contents()):
                raise InputError(
                    f"data.chat_template_kwargs would have no effect on {label}, whose prompts are plain text; "
                    "set data.chat_template=true, or remove it"
                )


def require_demonstrations(data: Data, config: DataConfig, is_sampled: bool) -> None:
    """An evaluation set that `is_sampled` may do without, if all its rows do."""
    for prompts in (data.train, *data.eval.values()):
        lacking = [prompt.origin for prompt in prompts if not prompt.demonstration]
        if lacking and (prompts is data.train or not is_sampled or len(lacking) < len(prompts)):
            hint = "" if prompts is data.train or is_sampled else ". To evaluate on it by sampling, add rewards"
            raise InputError(
                f"{lacking[0]}: SFT needs `messages` with an assistant message, or a completion under "
                f"{config.completion_key!r} (data.completion_key), which {len(lacking):,} row(s) lack{hint}"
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
