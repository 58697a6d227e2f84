"""What `verify` trains on: rollouts chosen to be awkward."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from megatron_grpo.batching.tree import RowId
from megatron_grpo.models import Architecture
from megatron_grpo.records import ROUTING, TEACHER_LOGPROBS, Call, Episode, Group, Row, Score

MAX_NEW_TOKENS = 48
MAX_TOKENS = 96
ATTEMPTS = 3  # in bfloat16, where rounding may be unlucky
MICRO_BATCH_TOKENS = 40  # some groups split, so that their prefixes are held, and some rows exceed it


def awkward_groups(vocab_size: int, data_parallel: int, text: Sequence[int] = ()) -> list[Group]:
    """Skewed lengths, one-token prompts and completions, masks with holes, unscored episodes and equal rewards; and
    episodes of several rows, with prefixes shared across turns, episodes and groups; a chat that drops its
    thinking; and one group of two players and a judge. Their tokens are those of `text`, or else random."""
    draw, running_text = random.Random(0), itertools.cycle(text)

    def ids(count: int) -> list[int]:
        if text:
            return list(itertools.islice(running_text, count))
        return [draw.randrange(vocab_size) for _ in range(count - 1)] + [vocab_size - 1]

    def row(prompt: list[int], completion: list[int], kept: float = 1.0) -> Row:
        mask = np.array([draw.random() < kept for _ in completion])
        return Row(np.array(prompt, np.int32), np.array(completion, np.int32), mask)

    def single(prompt: list[int], length: int, reward: float | None, kept: float = 1.0) -> Episode:
        return Episode((row(prompt, ids(length), 0.0 if reward is None else kept),), Score(reward))

    def dialogue(prompt: list[int], replies: list[list[int]], reward: float, forgets: bool = False) -> Episode:
        rows, context = [], prompt
        for reply in replies:
            rows.append(row(context, reply))
            context = (prompt if forgets else context + reply) + ids(2)
        return Episode(tuple(rows), Score(reward))

    short, long, plain, system, opening = ids(1), ids(31), ids(7), ids(6), ids(4)
    first, second = system + ids(3), system + ids(5)
    groups = [
        (single(short, 1, 1.0), single(short, MAX_NEW_TOKENS, 0.0), single(short, 2, 0.5)),
        (single(long, 3, 1.0), single(long, 20, 0.0, 0.5), single(long, 9, 0.2, 0.0), single(long, 5, None)),
        (single(plain, 4, 0.7), single(plain, 11, 0.7)),
        (
            dialogue(first, [opening, ids(3), ids(5)], 1.0),
            dialogue(first, [opening, ids(6)], 0.1),  # the same sampled tokens count for both
            dialogue(first, [opening[:2] + ids(3)], 0.4),
        ),
        (dialogue(second, [ids(14), ids(16), ids(12)], 0.9, forgets=True), single(second, 2, 0.3)),
    ]
    sides = [("first", first, 1.0), ("second", second, -0.5)]
    games = [
        replace(dialogue(prompt, [ids(2), ids(3)], sign * result), role=role, joins_previous=role != "first")
        for result in (1.0, 0.2, -0.4)
        for role, prompt, sign in sides
    ]
    groups.append((*games, replace(single(plain, 3, None), role="judge", joins_previous=True)))
    history = ids(22)
    thinking = tuple(row(history[:end], ids(9)) for end in (10, 13, 16, 19, 22))
    groups.append((Episode(thinking, Score(0.8)), single(history[:10], 2, 0.0)))
    for _ in range(min(data_parallel + 1, 64)):
        prompt = system[: draw.randint(0, 6)] + ids(draw.randint(2, 14))
        lengths = [min(MAX_NEW_TOKENS, 1 + int(draw.expovariate(0.1))) for _ in range(4)]
        groups.append(tuple(single(prompt, length, draw.random()) for length in lengths))
    return groups


def with_first_token(groups: list[Group], token: int) -> list[Group]:
    return _each_row(groups, lambda row: replace(row, prompt_ids=np.array([token, *row.prompt_ids[1:]], np.int32)))


def with_other_ids(groups: list[Group], vocab_size: int, shift: int) -> list[Group]:
    """The same shapes. The last id stays, as it tests the edge of the vocabulary."""

    def shifted(ids: np.ndarray) -> np.ndarray:
        return np.where(ids == vocab_size - 1, ids, (ids + shift) % (vocab_size - 1))

    return _each_row(
        groups, lambda row: replace(row, prompt_ids=shifted(row.prompt_ids), completion_ids=shifted(row.completion_ids))
    )


def with_random_teacher(groups: list[Group]) -> list[Group]:
    """As from `teacher.urls`."""
    draw = np.random.default_rng(0)
    return _each_row(
        groups, lambda row: row.with_value(TEACHER_LOGPROBS, draw.normal(-7, 1, len(row.loss_mask)).astype(np.float32))
    )


def with_random_calls(groups: list[Group]) -> list[Group]:
    """As from an agent. A longer row has two calls, with a token between them that is in neither."""
    draw = random.Random(0)

    def with_calls(row: Row) -> Row:
        length = len(row.completion_ids)
        spans = [(0, length // 2), (length // 2 + 1, length)] if length > 3 else [(0, length)]
        return replace(row, calls=tuple(Call(first, stop, draw.random()) for first, stop in spans))

    return _each_row(groups, with_calls)


def with_random_routing(groups: list[Group], model: Architecture) -> list[Group]:
    """As from a sampler. Rows agree on the prefixes that they share, but every third strays from its third token on."""
    assert model.experts
    count, (layers, per_token), numbers = model.experts.count, model.routing_shape, itertools.count()

    def routed(row: Row) -> Row:
        ids, strays = [*row.prompt_ids, *row.completion_ids], next(numbers) % 3 == 2
        draws = (np.random.default_rng([*ids[:end], int(strays and end > 2)]) for end in range(1, len(ids)))
        chosen = np.stack([draw.random((layers, count)).argsort()[:, :per_token] for draw in draws])
        return replace(row, inputs={ROUTING: np.sort(chosen).astype(np.int16)})

    return _each_row(groups, routed)


def trained_rows(groups: Sequence[Group]) -> dict[RowId, Row]:
    episodes = enumerate(episode for group in groups for episode in group)
    return {RowId(i, number): row for i, each in episodes for number, row in enumerate(each.rows) if row.loss_tokens}


def _each_row(groups: list[Group], change: Callable[[Row], Row]) -> list[Group]:
    return [tuple(replace(episode, rows=tuple(map(change, episode.rows))) for episode in group) for group in groups]
