"""Choose what the report shows, and fill its template."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from megatron_grpo.report import charts
from megatron_grpo.report.charts import Chart, build_chart, show
from megatron_grpo.report.conversation import passages, sampled_tokens
from megatron_grpo.report.findings import findings
from megatron_grpo.report.runs import Points, ReportedRun, number, read_runs, series
from megatron_grpo.report.thumbnails import later_images, prompt_images, thumbnails

# A key that ends in a slash stands for all keys under it. Metrics that are not listed go under "Other".
_SECTIONS = {
    "Reward": {
        "reward": "Mean reward",
        "reward/": "Reward: ",
        "reward_std": "Spread of rewards",
        "zero_advantage_groups": "Share of groups with equal rewards",
        "discarded_groups": "Groups replaced by dynamic sampling",
        "reward_failures": "Reward failures",
        "engine_failures": "Samples lost to a server",
        "agent_failures": "Episodes lost to the agent",
        "unscored": "Samples with no score",
        "unscored/": "Samples with no score from ",
    },
    "Logged by rewards": {"logged/": ""},
    "By source": {"source/": ""},
    "By role": {"role/": ""},
    "Completions": {
        "completion_length": "Mean length in tokens",
        "completion_length_max": "Longest completion",
        "truncated": "Share cut off",
        "turns": "Calls of the model in an episode",
        "tool_calls": "Tool calls in an episode",
        "tool_failures": "Tool calls that failed",
        "entropy": "Entropy",
    },
    "Update": {
        "loss": "Loss",
        "grad_norm": "Gradient norm",
        "update_size": "Change of a weight in an update",
        "lr": "Learning rate",
        "kl": "KL to the reference",
        "teacher_kl": "Reverse KL to the teacher",
        "clip_fraction": "Share of tokens clipped",
        "logprob_gap": "Log-prob gap",
        "loss_tokens": "Loss tokens",
        "staleness": "Staleness in steps",
        "skipped_updates": "Skipped updates",
    },
    "Speed": {
        "tokens_per_second": "Completion tokens a second",
        "computed_tokens": "Tokens computed",
        "mfu": "Model FLOPs utilisation in training",
        "peak_memory_gib": "Peak memory in GiB",
        "time/": "Seconds: ",
    },
}
_QUIET_AT_ZERO = (
    "reward_failures",
    "engine_failures",
    "agent_failures",
    "unscored",
    "staleness",
    "skipped_updates",
    "kl",
)
_NOT_CURVES = ("step", "set", "prompts", "samples")
_MAX_CHARACTERS = 6000  # of one text


def render_report(folders: Sequence[Path]) -> str:
    runs = read_runs(folders)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"show": lambda value: show(number(value)), "clip": _clip}
    environment.filters |= {"passages": passages, "sampled_tokens": sampled_tokens}
    environment.filters |= {"prompt_images": prompt_images, "later_images": later_images, "thumbnails": thumbnails}
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    settings = {key: [run.settings.get(key, "–") for run in runs] for key in keys}
    return environment.get_template("report.html").render(
        runs=runs,
        frame=charts,
        summary=list(_summary(runs)),
        findings=[list(findings(run)) for run in runs],
        sections={title: found for title, found in _sections(runs) if found},
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
    )


def _clip(text: object) -> str:
    text, half = str(text), _MAX_CHARACTERS // 2
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _summary(runs: list[ReportedRun]) -> Iterator[tuple[str, list[str]]]:
    def change(points: Points) -> str:
        return " → ".join(show(value) for _, value in dict.fromkeys(points[:1] + points[-1:])) or "–"

    yield "Model", [run.settings.get("model.path", "–") for run in runs]
    yield "Steps", [f"{run.metrics[-1]['step'] if run.metrics else 0:,}" for run in runs]
    if any("reward" in step for run in runs for step in run.metrics):
        yield "Reward, first → last step", [change(series(run.metrics, "reward")) for run in runs]
    if any("reward" not in step for run in runs for step in run.metrics):  # SFT
        yield "Loss, first → last step", [change(series(run.metrics, "loss")) for run in runs]
    if any(value for run in runs for _, value in series(run.metrics, "unscored")):
        yield "Samples with no score, first → last step", [change(series(run.metrics, "unscored")) for run in runs]
    evaluated = ["loss", "reward", "pass@1"]
    if any(series(run.metrics, "teacher_kl") for run in runs):
        evaluated.append("teacher_kl")
        yield "Reverse KL to the teacher", [change(series(run.metrics, "teacher_kl")) for run in runs]
    for name in _set_names(runs):
        has_lost = any(value for run in runs for _, value in series(run.evaluations.get(name, []), "unscored"))
        for key in [*evaluated, "unscored"] if has_lost else evaluated:
            if any(by_run := [series(run.evaluations.get(name, []), key) for run in runs]):
                yield f"{name}: {key}", list(map(change, by_run))
    seconds = [round(sum(value for _, value in series(run.metrics, "time/step"))) for run in runs]
    yield "Time in steps", [f"{s // 3600}:{s // 60 % 60:02}:{s % 60:02}" for s in seconds]


def _set_names(runs: list[ReportedRun]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.evaluations))


def _sections(runs: list[ReportedRun]) -> Iterator[tuple[str, list[Chart]]]:
    steps = [r["step"] for run in runs for records in (run.metrics, *run.evaluations.values()) for r in records] or [0]
    span, names = range(min(steps), max(steps) + 1), [run.name for run in runs]

    def draw(tables: list[list[dict]], titles: dict[str, str]) -> list[Chart]:
        drawn, rewards = [], [key for key in titles if key.startswith("reward/")]
        for key, title in titles.items():
            by_run = [series(table, key) for table in tables]
            values = [value for points in by_run for _, value in points]
            if [key] == rewards and by_run == [series(table, "reward") for table in tables]:
                continue  # the only reward
            if values and (any(values) or key not in _QUIET_AT_ZERO):
                drawn.append(build_chart(key, title, by_run, names, span))
        return drawn

    def keys_of(tables: list[list[dict]]) -> list[str]:
        keys = dict.fromkeys(key for table in tables for record in table for key in record)
        return [key for key in keys if key not in _NOT_CURVES]

    metrics = [run.metrics for run in runs]
    unused = keys_of(metrics)
    for section, listed in _SECTIONS.items():
        titles = {
            key: title + key.removeprefix(pattern)
            for pattern, title in listed.items()
            for key in unused
            if key == pattern or (pattern.endswith("/") and key.startswith(pattern))
        }
        unused = [key for key in unused if key not in titles]
        yield section, draw(metrics, titles)
        if section == "Reward":
            known = _SECTIONS["Reward"] | _SECTIONS["Completions"] | _SECTIONS["Update"]
            for name in _set_names(runs):
                tables = [run.evaluations.get(name, []) for run in runs]
                keys = [key for key in keys_of(tables) if key not in ("reward_std", "completion_length_max")]
                titles = {key: known.get(key, key.replace("reward/", "Reward: ")) for key in keys}
                yield f"Evaluation: {name}", draw(tables, titles)
    yield "Other", draw(metrics, {key: key for key in unused})
