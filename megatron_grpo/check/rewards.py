"""The part of `check` that tries the reward functions on gold answers and on wrong ones."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from megatron_grpo.config import Config
from megatron_grpo.errors import InputError
from megatron_grpo.records import Prompt, Score
from megatron_grpo.rewards.gold import gold_answer
from megatron_grpo.rollout.task import Task
from megatron_grpo.rollout.trial import score_text

_NO_ANSWER = "I do not know."
_FORMS = ("{}", "\\boxed{{{}}}", "<answer>{}</answer>", "#### {}", "Answer: {}")  # a function may need one of them
_ROWS, _FILES = 6, 16  # few, as a function may call a paid service

Snapshots = Mapping[str | None, bytes | None]  # of an environment, by source


@dataclass(frozen=True)
class _Trial:
    prompt: Prompt
    scores: dict[str, Score]  # by completion
    gold_wins: bool | None  # over a wrong answer in the same form; None if the row has no gold answer


def try_rewards(config: Config, task: Task, environments: Snapshots | None = None) -> tuple[list[str], list[str]]:
    """Returns lines on what the first prompt of each training source got, and warnings.

    A function of some weight that fails on all of a source or an evaluation set is an error. With an agent it is a
    warning, as the completions tried have no tool calls, and all of a source have its one of `environments`.
    """
    tester = _Tester(config, task, environments)
    training, *evaluations = (
        [[tester.try_on(row) for row in _spread(source_rows)] for source_rows in _by_source(rows)]
        for rows in (task.data.train, *task.data.eval.values())
    )
    lines = list(tester.report(training[0][0]))
    for first, *_ in training[1:]:
        lines += [f"On {first.prompt.origin}, of the source {first.prompt.source}:", *tester.report(first)]
    if any(each.function == "reward_model" and each.kwargs.get("device") != "cpu" for each in config.rewards):
        lines.append("With GPUs, each reward worker holds the reward model on one. The memory plan leaves that out.")
    return lines, [warning for trials in chain(training, *evaluations) for warning in tester.warnings(trials)]


@dataclass
class _Tester:
    config: Config
    task: Task
    environments: Snapshots | None

    def try_on(self, prompt: Prompt) -> _Trial:
        gold = gold_answer(prompt.columns)
        if gold is None:
            return _Trial(prompt, self._score(prompt, [_NO_ANSWER]), None)
        gold = str(gold[0] if isinstance(gold, list) and gold else gold)
        shown = self._score(prompt, [gold, _NO_ANSWER])
        pairs = [[form.format(gold), form.format(_spoiled(gold))] for form in _FORMS]
        if any(each.function == "unit_tests" and each.covers(prompt.source) for each in self.config.rewards):
            pairs.insert(0, [gold if "```" in gold else f"```python\n{gold}\n```", _NO_ANSWER])
        for texts in pairs:
            scores = shown | self._score(prompt, [text for text in texts if text not in shown])
            right, wrong = (scores[text].reward for text in texts)
            if right is not None and (wrong is None or right > wrong):
                return _Trial(prompt, {texts[0]: scores[texts[0]], _NO_ANSWER: scores[_NO_ANSWER]}, True)
        return _Trial(prompt, shown, False)

    def _score(self, prompt: Prompt, texts: list[str]) -> dict[str, Score]:
        """Score each text as a group of its own, so that a function that raises on one still scores the others."""
        size = self.config.rollout.group_size
        return {text: score_text(self.task, prompt, text, size, self.environments) for text in texts}

    def warnings(self, trials: list[_Trial]) -> Iterator[str]:
        weighted = [name for name, weight in self.task.scorer.weights.items() if weight]
        for name in self.task.scorer.names:
            failed = [trial for trial in trials if all(name in score.failures for score in trial.scores.values())]
            if failed:
                cause = next(iter(failed[0].scores.values())).failures[name]
                message = f"{failed[0].prompt.origin}: the reward {name} failed: {cause}"
                if self._is_mixed() and len(failed) == len(trials):
                    message += f". If it is not for {failed[0].prompt.source}, list the others under its sources"
                if name in weighted and len(failed) == len(trials) and not self.config.agent.is_on:
                    raise InputError(message)
                yield message
        if len(self.task.scorer.weights) > len(self.task.scorer.names):  # the agent's own reward may tell them apart
            return
        unscored = [trial for trial in trials if all(score.reward is None for score in trial.scores.values())]
        tied = [trial for trial in trials if trial.gold_wins is False and trial not in unscored]
        for found, problem in (
            (unscored, "no completion gets a score, so all would be masked"),
            (tied, "the gold answer scores the same as a wrong one, or lower"),
        ):
            if found:
                yield f"{found[0].prompt.origin}: {problem} ({len(found)} of the {len(trials)} prompts tried)"
        if any(each.function == "math_answer" and each.covers(trials[0].prompt.source) for each in self.config.rewards):
            yield from islice(filter(None, (_unread_answer(trial.prompt) for trial in trials)), 1)

    def report(self, trial: _Trial) -> Iterator[str]:
        for text, score in trial.scores.items():
            yield f"{_short(text)!r} gets {self._describe(score, trial.prompt.source)}"
        score = next(iter(trial.scores.values()))
        if score.metrics:
            yield f"Metrics: {', '.join(f'logged/{name}' for name in score.metrics)}."
        if score.extras:
            yield f"Saved with each sample: {', '.join(score.extras)}."

    def _is_mixed(self) -> bool:
        return self.task.data.train[0].source is not None

    def _describe(self, score: Score, source: str | None) -> str:
        parts = []
        for name, reward in zip(self.task.scorer.names, self.config.rewards, strict=True):
            if not reward.covers(source):
                continue
            value = score.parts[name]
            factor = "" if reward.weight == 1 else f" × {reward.weight:g}"
            shown = "None" if value is None else f"{value:g}{factor}"
            parts.append(f"{name} failed: {score.failures[name]}" if name in score.failures else f"{name} {shown}")
        total = "no score, so it would be masked" if score.reward is None else f"{score.reward:g}"
        return f"{total} ({', '.join(parts) or f'no function has {source} among its sources'})"


def _by_source(prompts: Sequence[Prompt]) -> list[Sequence[Prompt]]:
    if prompts[0].source is None:
        return [prompts]
    sources = defaultdict(list)
    for prompt in prompts:
        sources[prompt.source].append(prompt)
    return list(sources.values())


def _spread(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Some from all over the set, and one from each file that holds a thousandth of it."""
    rows = {row * len(prompts) // _ROWS for row in range(_ROWS)}
    sampled = reversed(range(0, len(prompts), 1 + len(prompts) // 1000))
    first_of_file = {prompts[row].origin.rpartition(":")[0]: row for row in sampled}
    return [prompts[row] for row in sorted({*rows, *list(first_of_file.values())[:_FILES]})]


def _unread_answer(prompt: Prompt) -> str | None:
    """OlympiadBench and others have a worked solution, and the answer under a name of their own."""
    unread = [name for name, value in prompt.columns.items() if name.lower().endswith("_answer") and value is not None]
    if not unread or (gold := gold_answer(prompt.columns)) is None or gold != prompt.columns.get("solution"):
        return None
    return f"{prompt.origin}: math_answer takes the gold answer from 'solution'; to use {unread[0]!r}, name it 'answer'"


def _spoiled(gold: str) -> str:
    """A wrong answer that looks like the right one."""
    spoiled = re.sub(r"[0-9]", lambda digit: str((int(digit[0]) + 1) % 10), gold)
    return _NO_ANSWER if spoiled == gold else spoiled


def _short(text: str) -> str:
    return text if len(text) <= 50 else f"...{text[-47:]}"
