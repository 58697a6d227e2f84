"""Score a group's attempts, each role apart from the others."""

from collections.abc import Sequence

from megatron_grpo.engines.loop import together
from megatron_grpo.records import Attempt, Prompt, Score
from megatron_grpo.rewards.workers.calls import GroupInput, Rating
from megatron_grpo.rollout.shaping import score_unfinished
from megatron_grpo.rollout.task import Task


async def score_episodes(
    task: Task, prompt: Prompt, episodes: Sequence[Sequence[Attempt]], trained_steps: int
) -> list[Score]:
    """One for each role of each episode, in order. A role that is not trained on gets no reward, and no failure."""
    rewarded = trained_roles(episodes)
    attempts = [each for roles in episodes for each in roles]
    is_scored = [flag for roles in episodes for flag in _scored_roles(roles, rewarded)]
    by_role: dict[str | None, list[int]] = {}
    for place, attempt in enumerate(attempts):
        if is_scored[place]:
            by_role.setdefault(attempt.role, []).append(place)
    peers = ([attempts[place] for place in places] for places in by_role.values())
    results = await together(_score_peers(task, prompt, each, trained_steps) for each in peers)
    scores = [Score(None)] * len(attempts)
    for places, of_role in zip(by_role.values(), results, strict=True):
        for place, score in zip(places, of_role, strict=True):
            scores[place] = score
    return scores


def trained_roles(episodes: Sequence[Sequence[Attempt]]) -> set[str | None]:
    return {None, *(each.role for roles in episodes for each in roles if isinstance(each.reward, float))}


def _scored_roles(roles: Sequence[Attempt], rewarded: set[str | None]) -> list[bool]:
    """An episode that failed or ran out does not say which roles it trains, so its group's other episodes do.

    If none does, it counts against every role, or a role's mean would gain from it.
    """
    first = roles[0]
    if any(isinstance(each.reward, float) for each in roles) or not (
        first.failures or first.reward or first.is_unfinished
    ):
        return [each.role is None or each.reward is not None for each in roles]
    flags = [each.role in rewarded for each in roles]
    return flags if any(flags) else [True] * len(roles)


async def _score_peers(task: Task, prompt: Prompt, attempts: Sequence[Attempt], trained_steps: int) -> list[Score]:
    given = iter(await _ask_rewards(task, prompt, [each for each in attempts if not each.failures], trained_steps))
    scores = [Score(None, failures=each.failures) if each.failures else next(given) for each in attempts]
    if not (agent := task.agents.get(prompt.source)):
        return scores
    unfinished = [each.is_unfinished for each in attempts]
    return score_unfinished(scores, unfinished, agent.reward_name, agent.config.unfinished_reward)


async def _ask_rewards(task: Task, prompt: Prompt, attempts: Sequence[Attempt], trained_steps: int) -> list[Score]:
    if not attempts:
        return []
    group = GroupInput(
        prompt,
        texts=[each.text for each in attempts],
        completion_ids=[
            [token for row in each.rows for token in row.completion_ids[row.loss_mask].tolist()] for each in attempts
        ],
        finish_reasons=[str(each.rows[-1].finish_reason) for each in attempts],
        messages=[each.messages for each in attempts if each.messages] or None,
        environments=[each.environment for each in attempts if each.environment] or None,
        conversation=task.conversation(prompt),
        state=task.scorer.length.state_after(trained_steps),
    )
    name = agent.reward_name if (agent := task.agents.get(prompt.source)) else None
    own = {name: [Rating(each.reward, each.metrics) for each in attempts]} if name else None
    return await task.scorer.score_group(group, own)
