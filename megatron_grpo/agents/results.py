"""What an agent's function or environment returns: rewards for the episode, for roles and for single calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_grpo.rewards.workers.calling import to_outcome

_KEYS = ("score", "turns", "roles")
Calls = Sequence[tuple[str | None, str | None]]  # the role and the reply's id of each


class ResultError(ValueError):
    """It fails the agent's own reward."""


@dataclass(frozen=True)
class Result:
    score: float | None = None  # of the calls that name no role
    turns: Mapping[str | int, float] | None = None  # by a reply's id, or by a call's place in the episode
    roles: Mapping[str, float] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)

    def call_rewards(self, calls: Calls) -> dict[int, float]:
        """By each call's place. All the choices of one reply get its reward."""
        turns = self.turns or {}
        known = {*range(len(calls)), *(reply_id for _, reply_id in calls)}
        if unknown := [key for key in turns if key not in known]:
            raise ResultError(
                f"turns has {unknown[0]!r:.60}, which is neither a reply's id nor the place of one of the "
                f"episode's {len(calls)} call(s)"
            )
        keys = ((place, place if place in turns else reply_id) for place, (_, reply_id) in enumerate(calls))
        return {place: turns[key] for place, key in keys if key is not None and key in turns}

    def role_rewards(self, calls: Calls) -> dict[str | None, float]:
        """The whole reward of each role that made a call, and was given one."""
        spoke = dict.fromkeys(role for role, _ in calls)
        given = {role: self.score if role is None else self.roles.get(role) for role in spoke}
        totals = {role: reward for role, reward in given.items() if reward is not None}
        for place, reward in self.call_rewards(calls).items():
            totals[calls[place][0]] = totals.get(calls[place][0], 0.0) + reward
        if not totals and None not in spoke and (self.score is not None or self.roles):
            raise ResultError(
                f"its calls were made as {', '.join(map(str, spoke))}, and its result's roles has none of these; "
                "score is for the calls without a role"
            )
        for total in totals.values():
            _reward(total)
        return totals


def read_result(value: Any) -> Result | str:
    """Plain data, or what is wrong with the value."""
    try:
        if not isinstance(value, Mapping):
            return Result(_reward(value))
        if value.keys().isdisjoint(_KEYS):
            raise ResultError(f"returned {value!r:.60}, which has no score, turns or roles")
        turns = value.get("turns")
        return Result(
            _reward(value.get("score")),
            None if turns is None else _rewards("turns", dict(enumerate(turns)) if isinstance(turns, list) else turns),
            _rewards("roles", value.get("roles") or {}),
            numbers_in({key: each for key, each in value.items() if key not in _KEYS}),
        )
    except ResultError as error:
        return str(error)


def numbers_in(values: Any) -> dict[str, float]:
    outcomes = {str(key): to_outcome(each) for key, each in values.items()} if isinstance(values, Mapping) else {}
    return {key: each for key, each in outcomes.items() if isinstance(each, float)}


def _rewards(name: str, values: Any) -> dict[Any, float]:
    if not isinstance(values, Mapping):
        raise ResultError(f"{name} is {values!r:.60}, not a dict of rewards")
    rewards = {key if type(key) is int and name == "turns" else str(key): _reward(each) for key, each in values.items()}
    return {key: reward for key, reward in rewards.items() if reward is not None}


def _reward(value: Any) -> float | None:
    if isinstance(outcome := to_outcome(value), str):
        raise ResultError(outcome)
    return outcome
