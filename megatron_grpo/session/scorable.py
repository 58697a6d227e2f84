"""Find a source or a file of prompts that the rewards cannot score, before any of it is generated."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from megatron_grpo.config import Config
from megatron_grpo.config.rewards import JudgeSettings, RewardConfig
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.records import Prompt
from megatron_grpo.rewards.calls import GroupInput
from megatron_grpo.rewards.gold import GOLD_COLUMNS, has_value, with_ground_truth
from megatron_grpo.rewards.registry import BUILT_INS
from megatron_grpo.rollout.task import Task

# A built-in needs one column of each tuple. Where it is empty, these give None, and the others fail or give 0.
_ABSTAINING = {"math_answer": [GOLD_COLUMNS], "exact_match": [("answer",)]}
_NEEDS = _ABSTAINING | {"addition_sentence": [("answer",)], "countdown": [("nums",), ("target",)]}
_OF_FORM_ALONE = ("regex_format", "think_answer_format")
_TRIAL_TEXT, _TRIAL_ROWS = "1", 3


def find_unscorable(config: Config, task: Task, with_training: bool) -> Iterator[str]:
    """A message for each such file."""
    sets = {"data.train": task.data.train} if with_training else {}
    sets |= {f"the evaluation set {name}": prompts for name, prompts in task.data.eval.items()}
    if config.data.eval_split:  # a few of each file's rows say less than the rest
        del sets["the evaluation set held_out"]
    files = [(key, rows) for key, prompts in sets.items() for rows in prompts.by_file()]
    has_agent_reward = len(task.scorer.weights) > len(config.rewards)
    for key, rows in files:
        source = rows[0].source
        rewards = [reward for reward in config.rewards if reward.weight and reward.covers(source)]
        problems = _lacking_columns(rewards, rows, has_agent_reward)
        if not problems and not config.agent.is_on and any(reward.function not in BUILT_INS for reward in rewards):
            problems = _fails_a_trial(config, task, rows, [other for _, other in files])
        if problems:
            place = f"data.mixture.{source}" if key == "data.train" and source else key
            advice = ", or list the sources that each reward is for under its `sources`" if config.data.mixture else ""
            file = rows[0].origin.rpartition(":")[0]
            yield f"{place}: no row of {file} {problems[0]}. Add or rename the column{advice}"


def _lacking_columns(rewards: list[RewardConfig], rows: PromptSet, has_agent_reward: bool) -> list[str]:
    """A function that gives None is no problem beside another that judges the answer, as in a run of several tasks."""
    lacking = {
        index: f"has a value under {' or '.join(map(repr, columns))}, which {reward.function} needs"
        for index, reward in enumerate(rewards)
        for columns in _needs(reward)
        if not _any_has(rows, columns)
    }
    others = [reward for index, reward in enumerate(rewards) if index not in lacking]
    is_judged = has_agent_reward or any(reward.function not in _OF_FORM_ALONE for reward in others)
    names = set(with_ground_truth(rows[0].columns))  # of the whole set
    abstaining = [name for name, (columns,) in _ABSTAINING.items() if is_judged and names.intersection(columns)]
    return [text for index, text in lacking.items() if rewards[index].function not in abstaining]


def _needs(reward: RewardConfig) -> list[tuple[str, ...]]:
    if reward.function == "judge":
        return [(name,) for name in JudgeSettings.model_validate(reward.kwargs).columns]
    needs: list[tuple[str, ...]] = list(_NEEDS.get(reward.function, ()))
    return [columns for columns in needs if reward.kwargs.keys().isdisjoint(columns)]


def _fails_a_trial(config: Config, task: Task, rows: PromptSet, files: list[PromptSet]) -> list[str]:
    """Only a call tells what a user's function needs. It is made only if other files have a column that this lacks."""
    tried = rows[:: -(-len(rows) // _TRIAL_ROWS)]
    own = _filled(rows[0])
    richer = {frozenset(_filled(other[0]) - own): other[0] for other in files}
    for columns, control in richer.items():
        if lacking := sorted(name for name in columns if task.scorer.reads(name) and not _any_has(rows, [name])):
            if any(_is_scored(config, task, row) for row in tried):
                return []
            if _is_scored(config, task, replace(control, source=rows[0].source)):
                return [f"has a value under {' or '.join(map(repr, lacking))}, without which the rewards give no score"]
    return []


def _is_scored(config: Config, task: Task, prompt: Prompt) -> bool:
    size, ids = config.rollout.group_size, task.codec.tokenizer.encode(_TRIAL_TEXT, add_special_tokens=False)
    prompt = replace(prompt, rendered=task.codec.render(prompt))
    group = GroupInput(prompt, [_TRIAL_TEXT] * size, [ids] * size, ["stop"] * size)
    group = replace(group, conversation=task.conversation(prompt), state=task.scorer.length.state_after(0))
    return any(score.reward is not None for score in task.scorer.score_inputs([group])[0])


def _any_has(rows: PromptSet, columns: Collection[str]) -> bool:
    return any(not _filled(row).isdisjoint(columns) for row in rows)


def _filled(row: Prompt) -> set[str]:
    return {name.lower() for name, value in with_ground_truth(row.columns).items() if has_value(value)}
