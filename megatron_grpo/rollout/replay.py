"""Train from recorded rollouts."""

import filecmp
import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from megatron_grpo.batching.headers import Rollouts, describe
from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.config import Config
from megatron_grpo.data.readers.text_files import checked_lines, open_text
from megatron_grpo.engines.vllm.protocol import is_logprob
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture
from megatron_grpo.models.choices import routed_by_sampler
from megatron_grpo.models.planning.memory import Models
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import TEACHER_LOGPROBS, Group
from megatron_grpo.rollout.files import RolloutLine, parse_line, to_groups
from megatron_grpo.rollout.replayed_images import ReplayedImages
from megatron_grpo.rollout.shaping import mask_truncated
from megatron_grpo.rollout.source import Position
from megatron_grpo.rollout.stored_images import image_reader

logger = logging.getLogger(__name__)

MAX_LINE = 64 << 20  # characters; a million tokens take about 40 million


@dataclass
class RecordedStep:
    places: list[tuple[Path, int, int]] = field(default_factory=list)  # file, line number, offset
    groups: set[int] = field(default_factory=set)
    digest: str = ""
    routed: Architecture | None = None  # the model whose routing its lines hold, if that is to be replayed
    images: ReplayedImages = field(default_factory=lambda: ReplayedImages(None))

    def add(self, line: RolloutLine, continues_episode: bool, place: tuple[Path, int, int]) -> None:
        self.places.append(place)
        self.groups.add(line.group)
        trained_on = (self.digest, line.group, line.prompt_ids, line.completion_ids, line.reward, line.loss_mask)
        # Runs have stored digests of lines that had no episode, and those must still match.
        text = repr(trained_on) + (str(line.episode) if continues_episode else "")
        text += "".join(self.images.place(line, place[0].parent, f"{place[0]}:{place[1]}"))
        self.digest = hashlib.sha256(text.encode()).hexdigest()

    def read(self) -> Iterator[RolloutLine]:
        for path, places in groupby(self.places, key=lambda place: place[0]):
            read_image = image_reader(path)
            with open_text(path) as file:
                for _, number, offset in places:
                    file.seek(offset)
                    line = parse_line(file.readline(), origin := f"{path}:{number}")
                    self.images.place(line, path.parent, origin)
                    yield line.with_images(read_image)


class Replay:
    """The first rank reads, so only it needs the `steps`."""

    def __init__(self, steps: list[RecordedStep], config: Config, ranks: Ranks, position: Position) -> None:
        self._steps, self._config, self._ranks = steps, config, ranks
        self._position = replace(position, held={})  # kept for a return to a live engine

    def collect(self, step: int) -> Rollouts:
        with self._ranks.monitor.phase("generate"):
            groups = _read_groups(self._steps[step - 1], self._config) if self._ranks.is_first else []
            headers = self._ranks.from_first([describe(group, self._config) for group in groups])
        return Rollouts(headers, dict(enumerate(groups)))

    def wait_for_pending(self) -> None:
        pass

    def position(self) -> Position:
        return self._position

    def gather_metrics(self) -> dict[str, float]:
        return {}


def index_replay(config: Config, models: Models, processor: ImageProcessor | None = None) -> list[RecordedStep]:
    """Check every line before step 1, and remember where each step's are. The lowest recorded step is step 1."""
    source = config.rollout.replay_path
    assert source
    routed = routed_by_sampler(models.policy, config.algorithm.router_replay)
    images = ReplayedImages(processor)
    steps: dict[int, RecordedStep] = defaultdict(lambda: RecordedStep(routed=routed, images=images))
    consistency, has_turns = _ConsistencyCheck(), False
    for path in _files(source, config.output_dir):
        for number, offset, text in _lines(path):
            line = parse_line(text, origin := f"{path}:{number}")
            _check_line(line, origin, config, models)
            has_turns |= bool(line.turns)
            if line.teacher_logprobs and not config.teacher.is_on:
                consistency.warn_once(origin, "its teacher_logprobs are used only if teacher.urls is set, to any URL")
            steps[line.step].add(line, consistency.check(line, origin), (path, number, offset))
    if config.algorithm.turn_weight and steps and not has_turns:
        raise InputError(f"{source}: no line has turns, so algorithm.turn_weight would have no effect")
    used = sorted(steps)[: config.train.steps]
    if len(used) < config.train.steps:
        advice = f"; set train.steps={len(used)}" if used else ""
        raise InputError(f"{source} holds {len(used)} step(s), but train.steps is {config.train.steps}{advice}")
    for before, after in pairwise(used):
        if after != before + 1:
            raise InputError(f"{source} has no step {before + 1}, between its steps {before} and {after}")
    for number in used:
        if (groups := len(steps[number].groups)) % config.algorithm.updates_per_step != 0:
            raise InputError(
                f"{source}: step {number} has {groups} groups, which algorithm.updates_per_step "
                f"({config.algorithm.updates_per_step}) does not divide"
            )
    return [steps[number] for number in sorted(steps)]


def replayed_sizes(steps: list[RecordedStep], config: Config) -> tuple[int, int]:
    """For the memory plan: the longest prompt, and the most tokens that must be in one micro-batch."""
    prompt = tokens = 0
    for step in steps[: config.train.steps]:
        for header in (describe(group, config) for group in _read_groups(step, config)):
            prompt = max(prompt, header.longest_prompt)
            tokens = max([tokens, *(branch.tokens for _, tree in header.trees for branch in tree.branches)])
    return prompt, tokens


class _ConsistencyCheck:
    """Lines that belong together must agree, or they are likely to be from different runs."""

    def __init__(self) -> None:
        self._rewards: dict[tuple[int, int, int, str | None], tuple[float | None, str]] = {}
        self._prompts: dict[tuple[int, int, str | None], int] = {}
        self._rows: set[int] = set()
        self._warnings: set[str] = set()

    def check(self, line: RolloutLine, origin: str) -> bool:
        """Whether an earlier line is of the same episode."""
        prompt = hash(tuple(line.prompt_ids))
        if line.episode is None:
            if self._prompts.setdefault((line.step, line.group, line.role), prompt) != prompt:
                self.warn_once(
                    origin,
                    "prompt_ids differ from an earlier line's of its group. It has no `episode`, so it is trained as "
                    "an episode of its own",
                )
            return False
        episode = (line.step, line.group, line.episode, line.role)
        reward, first = self._rewards.setdefault(episode, (line.reward, origin))
        if reward != line.reward:
            raise InputError(
                f"{origin}: reward is {line.reward}, but {first} has {reward} for the same step, group and episode; "
                "the rows of an episode carry one reward, or one for each role"
            )
        if (row := hash((episode, prompt, *line.completion_ids))) in self._rows:
            self.warn_once(origin, "it repeats an earlier row of its episode, and both are trained on")
        self._rows.add(row)
        return first != origin

    def warn_once(self, origin: str, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning("%s: %s", origin, warning)


def _read_groups(step: RecordedStep, config: Config) -> list[Group]:
    return [mask_truncated(group, config.algorithm) for group in to_groups(step.read(), step.routed).values()]


def _check_line(line: RolloutLine, origin: str, config: Config, models: Models) -> None:
    model = models.policy
    if line.thinned:
        raise InputError(f"{origin}: logging.rollout_groups left out some of this step's groups; replay needs them all")
    if (largest := max(line.prompt_ids + line.completion_ids)) >= model.vocab_size:
        raise InputError(f"{origin}: token id {largest} is outside the model's vocabulary of {model.vocab_size}")
    model.check_length(tokens := len(line.prompt_ids) + len(line.completion_ids), f"{origin}: the sequence")
    for role, frozen in models.frozen.items():
        frozen.check_length(tokens, f"{origin}: for the {role}, the sequence")
    if config.algorithm.turn_weight:
        try:
            line.calls()
        except ValueError as error:
            raise InputError(f"{origin}: turns {error}") from None
    if config.teacher.urls and line.mask().any():
        _check_teacher_logprobs(line, origin)
    if line.logprobs is None and config.importance_level != "none" and line.mask().any():
        raise InputError(f"{origin}: importance weights need logprobs; record them, or set algorithm.importance=none")
    try:
        line.sampled_routing(routed_by_sampler(model, config.algorithm.router_replay))
    except ValueError as error:
        raise InputError(f"{origin}: routing {error}; algorithm.router_replay=sampler needs it") from None


def _check_teacher_logprobs(line: RolloutLine, origin: str) -> None:
    if (values := line.values().get(TEACHER_LOGPROBS)) is None:
        raise InputError(
            f"{origin}: a replay does not ask teacher.urls, so it needs teacher_logprobs: a list of "
            f"{len(line.completion_ids)} numbers or nulls, one for each completion token. Or set teacher.path instead"
        )
    for place in np.flatnonzero(line.mask() & ~np.isnan(values)):
        if not is_logprob(values[place]):
            raise InputError(f"{origin}: teacher_logprobs[{place}] is {values[place]:g}, which is not a log-prob")


def _files(source: Path, output_dir: Path) -> list[Path]:
    folder = source / "rollouts" if (source / "rollouts").is_dir() else source
    files = (
        sorted(path for path in folder.iterdir() if path.suffix.lower() == ".jsonl") if folder.is_dir() else [source]
    )
    if not files or not source.exists():
        raise InputError(f"rollout.replay_path: {source} is neither a file nor a folder with .jsonl files")
    if files[0].resolve().parent == (output_dir / "rollouts").resolve():
        raise InputError("rollout.replay_path is where this run writes its own rollouts; choose another output_dir")
    _refuse_copies(files)
    return files


def _refuse_copies(files: list[Path]) -> None:
    """A group may span files, so a stray copy would double its episodes."""
    by_size: dict[int, list[Path]] = defaultdict(list)
    for path in files:
        if size := path.stat().st_size:
            for other in by_size[size]:
                if filecmp.cmp(other, path, shallow=False):
                    raise InputError(f"rollout.replay_path: {other} and {path} hold the same rollouts; remove one")
            by_size[size].append(path)


def _lines(path: Path) -> Iterator[tuple[int, int, str]]:
    with open_text(path) as file:
        if not file.seekable():
            raise InputError(f"{path} is compressed or a pipe; rollouts are read twice, so they must be a plain file")
        offset = file.tell()
        for number, text in enumerate(checked_lines(file, path, MAX_LINE), 1):
            if text.strip():
                yield number, offset, text
            offset = file.tell()
