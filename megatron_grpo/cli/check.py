"""`megatron-grpo check CONFIG`: everything that can go wrong before step 1, without loading weights."""

import argparse
import io
import os
import sys
import textwrap
from collections.abc import Iterator

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import Config, load_config
from megatron_grpo.data import Codec, Data, check_lengths, load_data
from megatron_grpo.errors import InputError
from megatron_grpo.records import Completion, Prompt, Score
from megatron_grpo.rewards import Scorer
from megatron_grpo.telemetry.loggers import require_loggers

_NO_ANSWER = "I do not know."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=int, metavar="RANKS", help="check the layout for this many ranks")
    parser.add_argument("--gpu-gib", type=float, metavar="GIB", help="compare the memory plan with GPUs of this size")


def run(options: argparse.Namespace) -> None:
    for flag, value in (("--world-size", options.world_size), ("--gpu-gib", options.gpu_gib)):
        if value is not None and not value > 0:
            raise InputError(f"{flag} must be above 0, not {value}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a prompt may not fit the terminal's encoding
    config = load_config(options.config, options.overrides)
    require_loggers(config)
    _check_output_dir(config)
    data = None if config.rollout.engine == "replay" else load_data(config.data, config.seed)

    # These bring torch with them, so a mistake above is reported without that wait.
    from megatron_grpo.cli.layout_report import describe_layout
    from megatron_grpo.models import open_model
    from megatron_grpo.parallel.device import require_usable_gpus
    from megatron_grpo.rollout.replay import index_replay
    from megatron_grpo.rollout.task import prompt_limit
    from megatron_grpo.session.inputs import check_settings

    model = open_model(config.model.path, weights=False)
    check_settings(config, model)
    _show("Layout", describe_layout(config, model.architecture, options.world_size, options.gpu_gib))
    if data is None:
        index_replay(config, model.architecture)
        _show("Rollouts", f"The records in {config.rollout.replay_path} are valid. They set each step's size.")
    else:
        codec = Codec(model.folder, config.data)
        data, longest = check_lengths(data, codec, config.data, prompt_limit(config, model.architecture))
        _show("Data", *_describe_data(data, longest))
        first = data.train[0]
        _show(f"First prompt ({first.origin}, {len(codec.encode(first)):,} tokens)", _clipped(codec.render(first)))
        _show("Rewards, tried on that prompt", *_try_rewards(config, data, codec))
        _show("Each step", *_describe_batch(config, len(data.train)))
    if options.gpu_gib is None:  # with it, the plan is for another machine
        require_usable_gpus()
    print("The config is ready to train.")


def _show(title: str, *lines: str) -> None:
    print(title, textwrap.indent("\n".join(lines), "  "), "", sep="\n", flush=True)


def _clipped(text: str) -> str:
    text = text if len(text) <= 3000 else f"{text[:1500]}\n[{len(text) - 3000:,} characters]\n{text[-1500:]}"
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text).rstrip("\n")


def _check_output_dir(config: Config) -> None:
    existing = next(path for path in (config.output_dir, *config.output_dir.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"output_dir: {existing} is not a folder that can be written to")


def _describe_data(data: Data, longest: int) -> Iterator[str]:
    columns = ", ".join(dict.fromkeys(name.lower() for name in data.train[0].columns)) or "none"
    yield f"{_count(len(data.train), 'training prompt')}. Columns for reward functions: {columns}."
    for name, prompts in data.eval.items():
        yield f"{_count(len(prompts), 'prompt')} in the evaluation set {name}."
    if not data.eval:
        yield "No evaluation set: data.eval or data.eval_split adds one."
    yield f"No prompt is longer than {longest:,} tokens."


def _try_rewards(config: Config, data: Data, codec: Codec) -> Iterator[str]:
    """A function that fails on every trial of a set is an error. One that fails on some is shown."""
    with Scorer(config.rewards, config.scoring) as scorer:
        for prompts in (data.train, *data.eval.values()):
            trials = [(prompt, text) for prompt in prompts[:2] for text in _trial_texts(prompt)]
            groups = [(prompt, [text] * 2, [_completion(text, codec)] * 2) for prompt, text in trials]
            scores = [group[0] for group in scorer.score(groups)]
            for name in scorer.names:
                if all(name in score.failures for score in scores):
                    raise InputError(f"{prompts[0].origin}: the reward {name} failed: {scores[0].failures[name]}")
            if prompts is data.train:
                for text, score in zip(_trial_texts(prompts[0]), scores, strict=False):
                    shown = text if len(text) <= 50 else f"...{text[-47:]}"
                    yield f"{shown!r} gets {_describe_score(score, config)}"


def _trial_texts(prompt: Prompt) -> list[str]:
    verl = prompt.columns.get("reward_model")
    gold = verl.get("ground_truth") if isinstance(verl, dict) else prompt.columns.get("answer")
    return [_NO_ANSWER] if gold is None else [str(gold), _NO_ANSWER]


def _completion(text: str, codec: Codec) -> Completion:
    ids = [*codec.tokenizer.encode(text, add_special_tokens=False), min(codec.stop_ids)]
    return Completion(ids, [0.0] * len(ids), "stop", 0)


def _describe_score(score: Score, config: Config) -> str:
    parts = []
    for (name, value), reward in zip(score.parts.items(), config.rewards, strict=True):
        shown = "None" if value is None else f"{value:g}" + f" × {reward.weight:g}" * (reward.weight != 1)
        parts.append(f"{name} failed: {score.failures[name]}" if name in score.failures else f"{name} {shown}")
    return f"{'no score, so it would be masked' if score.reward is None else f'{score.reward:g}'} ({', '.join(parts)})"


def _describe_batch(config: Config, rows: int) -> Iterator[str]:
    rollout, algorithm, steps = config.rollout, config.algorithm, config.train.steps
    prompts, updates = rollout.prompts_per_step, algorithm.updates_per_step * algorithm.epochs
    yield (
        f"Draws {_count(prompts, 'prompt')} and samples {rollout.group_size} completions for each: "
        f"{prompts * rollout.group_size:,} completions of up to {_count(rollout.max_new_tokens, 'token')}."
    )
    if rollout.max_refills:
        yield f"Replaces groups whose rewards are all equal, in up to {_count(rollout.max_refills, 'more round')}."
    groups = prompts // algorithm.updates_per_step
    yield (
        f"Makes {_count(updates, 'optimizer update')}, on {_count(groups, 'group')} "
        f"({groups * rollout.group_size:,} completions){' each' * (updates > 1)}; "
        f"a completion is trained on {'once' if algorithm.epochs == 1 else f'{algorithm.epochs} times'}."
    )
    yield f"Packs them into micro-batches of {config.train.micro_batch_tokens:,} tokens, which changes no update."
    yield (
        f"In {_count(steps, 'step')} that is {_count(steps * updates, 'update')} and "
        f"{'at least ' * bool(rollout.max_refills)}{steps * prompts / rows:,.2f} passes over the training prompts."
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
