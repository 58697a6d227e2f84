"""Rewards with the signatures and habits of open-r1's, TRL's and verl's."""

import copy
import enum
import json
import os

import numpy as np

MADE = []


def get_length_reward(per_character: float, offset: float = 0.0):
    if per_character > 0:
        raise ValueError("per_character must not be positive")
    MADE.append(os.getpid())

    def length_reward(completions, **kwargs):
        return [offset + per_character * len(completion[0]["content"]) for completion in completions]

    return length_reward


def get_language_reward(language: str = "python"):
    return lambda completions, **kwargs: [float(language in text) for text in completions]


def make_from_options(**options):
    async def constant(completions):
        return [options["value"]] * len(completions)

    return constant


def forgets_to_return(scale=1):
    def reward(completions):
        return [scale] * len(completions)


def times_made(completions):
    return [len(MADE)] * len(completions)


class Prefix:
    def __init__(self, prefix):
        self.prefix = prefix

    def __call__(self, solution_str, ground_truth):
        return float(solution_str.startswith(self.prefix))


class NotCallable:
    pass


def difficulty(level=None):
    return [float(each) for each in level]


def roles(prompts, completions):
    return [
        len(prompt) + 10 * (reply[0]["role"] == "assistant") for prompt, reply in zip(prompts, completions, strict=True)
    ]


def annealed(completions, **kwargs):
    state = kwargs.get("trainer_state")
    for name in ("global_step", "max_steps", "epoch", "num_train_epochs"):
        kwargs["log_metric"](name, getattr(state, name))
    return [len(text) * (1 - state.global_step / state.max_steps) for text in completions]


def loops_over_its_columns(completions, **columns):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return [json.loads(json.dumps(row))["level"] for row in copy.deepcopy(rows)]


def forwards_its_arguments(**arguments):
    def strict(prompts, completions, completion_ids, finish_reasons, level):
        return level

    return strict(**arguments)


class Kind(enum.IntEnum):
    SHORT = 1


def logs(prompts, completions, log_metric=None, log_extra=None):
    log_metric("longest", np.float32(max(map(len, completions))))
    log_metric("undefined", float("nan"))
    for text in completions:
        if text.startswith("a"):
            log_metric("length_with_a", len(text))
        log_extra("upper", [text.upper()])
    log_extra("odd", [{"array": np.arange(2), 1: float("inf"), "kind": Kind.SHORT, "half": "\ud800"}] * len(prompts))
    match prompts[0]:
        case "too few":
            log_extra("one", [1])
        case "text":
            log_metric("word", "high")
    return [0] * len(completions)


def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
    assert not kwargs
    right = solution_str == ground_truth
    return {"score": 1.0 if right else -1.0, "acc": np.bool_(right), "pred": solution_str, "reward": 7}


def compute_score_batched(data_sources, solution_strs, ground_truths, extra_infos, bonus=0):
    return [
        {"score": bonus + (text == gold) + info["index"], "from": source}
        for source, text, gold, info in zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    ]


def graded_if_gold(completions, **columns):
    return [
        None if gold is None else float(text == gold) for text, gold in zip(completions, columns["answer"], strict=True)
    ]
