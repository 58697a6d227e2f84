"""Find a source or a file of prompts that the rewards cannot score, before any of it is generated."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from megatron_grpo.checkpoint.manifest import readable_checkpoints
from megatron_grpo.config import Config
from megatron_grpo.config.sections.rewards import JudgeSettings, RewardConfig
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.errors import InputError
from megatron_grpo.migrations import warn_of_newer_rule
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.records import Prompt
from megatron_grpo.rewards.gold import GOLD_COLUMNS, has_value, with_ground_truth
from megatron_grpo.rewards.registry import BUILT_INS
from megatron_grpo.rollout.task import Task
from megatron_grpo.rollout.trial import score_text
from megatron_grpo.session.resume.identity import begins_stage

logger = logging.getLogger(__name__)

# A built-in needs one column of each tuple. Where it is empty, these give None, and the others fail or give 0.
_ABSTAINING: dict[str, list[tuple[str, ...]]] = {"math_answer": [GOLD_COLUMNS], "exact_match": [("answer",)]}
_NEEDS: dict[str, list[tuple[str, ...]]] = _ABSTAINING | {
    "addition_sentence": [("answer",)],
    "countdown": [("nums",), ("target",)],
    "unit_tests": [("tests", "test_list", "test", "outputs")],
}
_OF_FORM_ALONE = ("regex_format", "think_answer_format")
_REFUSED_SHARE = 0.1  # a smaller file is like a few rows with no gold answer, which are masked and counted
_TRIAL_TEXT, _TRIAL_ROWS = "1", 3

_Kinds = dict[frozenset[str], Prompt]  # a row for each set of columns that some file has values in


def require_scorable(config: Config, task: Task) -> None:
    """A stage that has begun may go on: to mend its prompts would change its identity."""
    for problem in find_unscorable(config, task, with_training=not config.is_supervised):
        newest = next(readable_checkpoints(RunFolder(config.output_dir).checkpoints), None)
        if newest is None or begins_stage(newest[1].identity, config):
            raise InputError(problem)
        warn_of_newer_rule(problem)


def with_loss_only_sets(config: Config, task: Task, warns: bool) -> Task:
    """SFT's held-out chats often have no gold answer, beside a benchmark that has. They are not sampled from."""
    if not (config.is_supervised and config.engine):
        return task
    files = {name: prompts.by_file() for name, prompts in task.data.eval.items()}
    kinds = _kinds_of(files)

    def is_scorable(rows: PromptSet) -> bool:
        source = rows[0].source
        is_covered = config.agent_of(source).reward_path or any(reward.covers(source) for reward in config.rewards)
        return bool(is_covered) and not _find_problem(config, task, rows, kinds)

    names = tuple(name for name, own in files.items() if own[0][0].demonstration and not any(map(is_scorable, own)))
    if len(names) == len(files):
        raise InputError(
            "the rewards can score no evaluation set, whose rows lack their columns or sources; "
            "SFT uses rewards only to evaluate, so add such a set or remove them"
        )
    if warns and names:
        logger.warning("the rewards cannot score the rows of %s, so only the loss is evaluated", ", ".join(names))
    return replace(task, loss_only_sets=names)


def find_unscorable(config: Config, task: Task, with_training: bool) -> Iterator[str]:
    """A message for each source or evaluation set in which such files hold more than a few of the rows."""
    names = (name for name in config.data.eval_sets if name not in task.loss_only_sets)
    sets = {f"the evaluation set {name}": task.data.eval[name] for name in names}
    if with_training:  # these also stand for the rows that `eval_split` took from them
        train = task.data.train
        sources = {f"data.mixture.{name}" if name else "data.train": rows for name, rows in train.spans.items()}
        sets = {key: train.select(rows) for key, rows in sources.items()} | sets
    files = {key: prompts.by_file() for key, prompts in sets.items()}
    kinds = _kinds_of(files)
    for key, own in files.items():
        found = [(rows, problem) for rows in own if (problem := _find_problem(config, task, rows, kinds))]
        if sum(len(rows) for rows, _ in found) >= _REFUSED_SHARE * len(sets[key]):
            rows, problem = found[0]
            advice = ", or list the sources that each reward is for under its `sources`" if config.data.mixture else ""
            yield f"{key}: no row of {rows[0].origin.rpartition(':')[0]} {problem}. Add or rename the column{advice}"


def _kinds_of(files: Mapping[str, list[PromptSet]]) -> _Kinds:
    return {frozenset(_filled(rows[0])): rows[0] for own in files.values() for rows in own}


def _find_problem(config: Config, task: Task, rows: PromptSet, kinds: _Kinds) -> str | None:
    rewards = [reward for reward in config.rewards if reward.weight and reward.covers(rows[0].source)]
    agent = task.agents.get(rows[0].source)
    problems = _lacking_columns(rewards, rows, has_agent_reward=bool(agent and agent.reward_name))
    if not problems and not agent and any(reward.function not in BUILT_INS for reward in rewards):
        problems = _fails_a_trial(config, task, rows, kinds)
    return next(iter(problems), None)


def _lacking_columns(rewards: list[RewardConfig], rows: PromptSet, has_agent_reward: bool) -> list[str]:
    """A function that gives None is no problem beside another that judges the answer, as in a run of several tasks."""
    lacking = {
        index: f"has a value under {' or '.join(map(repr, columns))}, which {reward.function} needs"
        for index, reward in enumerate(rewards)
        for columns in reversed(_needs(reward))  # so that the first is named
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
    return [columns for columns in _NEEDS.get(reward.function, []) if reward.kwargs.keys().isdisjoint(columns)]


def _fails_a_trial(config: Config, task: Task, rows: PromptSet, kinds: _Kinds) -> list[str]:
    """Only a call tells what a user's function needs. It is made only if other files have a column that this lacks."""
    tried = rows[:: -(-len(rows) // _TRIAL_ROWS)]
    for columns, control in kinds.items():
        if lacking := sorted(name for name in columns if task.scorer.reads(name) and not _any_has(rows, [name])):
            if any(_is_scored(config, task, row) for row in tried):
                return []
            if _is_scored(config, task, replace(control, source=rows[0].source)):
                return [f"has a value under {' or '.join(map(repr, lacking))}, without which the rewards give no score"]
    return []


def _is_scored(config: Config, task: Task, prompt: Prompt) -> bool:
    return score_text(task, prompt, _TRIAL_TEXT, config.rollout.group_size).reward is not None


def _any_has(rows: PromptSet, columns: Collection[str]) -> bool:
    return any(not _filled(row).isdisjoint(columns) for row in rows)


def _filled(row: Prompt) -> set[str]:
    return {name.lower() for name, value in with_ground_truth(row.columns).items() if has_value(value)}
