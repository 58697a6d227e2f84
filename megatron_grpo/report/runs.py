"""Read what a run wrote, while it may still be writing."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from megatron_grpo.config.secrets import without_secrets
from megatron_grpo.errors import InputError
from megatron_grpo.outputs.logs import EVALUATIONS, METRICS, Record, read_records

Episode = list[Record]  # its rows
Samples = dict[int, list[list[Episode]]]  # a few groups of a few steps
Points = list[tuple[int, float]]

_MAX_CONFIG_BYTES = 4 << 20
_SAMPLED_STEPS = 4
_GROUPS_READ = 64
_GROUPS_SHOWN = 3
_EVALUATED_SHOWN = 8  # of one prompt's samples


@dataclass(frozen=True)
class ReportedRun:
    name: str
    settings: dict[str, str]  # by dotted key
    metrics: list[Record]  # in step order
    evaluations: dict[str, list[Record]]  # by set, in step order
    samples: Samples
    evaluation_samples: dict[str, Samples]  # by the name of the set's folder


def number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value) else None


def series(records: Sequence[Record], key: str) -> Points:
    return [(record["step"], value) for record in records if (value := number(record.get(key))) is not None]


def read_runs(folders: Sequence[Path]) -> list[ReportedRun]:
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    # As much of each path as tells the runs apart.
    depth = next(n for n in itertools.count(1) if len({path.parts[-n:] for path in paths}) == len(paths))
    return [_read_run(path, str(Path(*path.parts[-depth:]))) for path in paths]


def _read_run(folder: Path, name: str) -> ReportedRun:
    if not folder.is_dir():
        raise InputError(f"{folder}: not a folder; give a run's output_dir")
    if not any((folder / file).is_file() for file in (METRICS, EVALUATIONS)):
        inner = sorted(str(path.parent) for path in folder.glob("*/metrics.jsonl"))
        hint = f"; did you mean {' '.join(inner[:5])}?" if inner else ", so no step has finished there"
        raise InputError(f"{folder} has no metrics.jsonl{hint}")
    sets: dict[str, list[Record]] = {}
    for record in read_records(folder / EVALUATIONS, strict=True):
        sets.setdefault(str(record.get("set", "eval")), []).append(record)
    return ReportedRun(
        name,
        _read_settings(spare if (spare := folder / "config.resolved.yaml").exists() else folder / "config.yaml"),
        _by_step(list(read_records(folder / METRICS, strict=True))),
        {set_name: _by_step(records) for set_name, records in sets.items()},
        _read_samples(folder / "rollouts"),
        {path.name: _read_evaluation_samples(path) for path in sorted(folder.glob("evaluations/*/"))},
    )


def _by_step(records: list[Record]) -> list[Record]:
    latest = {record["step"]: record for record in records}  # a resumed run may repeat steps
    return [latest[step] for step in sorted(latest)]


def _read_settings(path: Path) -> dict[str, str]:
    """Read them as text and without the schema, so that a run of another version still has a report."""

    def flatten(value: Any, key: str) -> Iterator[tuple[str, str]]:
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and value:
            for name, child in value.items():
                yield from flatten(child, f"{key}.{name}" if key else str(name))
        else:
            yield key, f"[{', '.join(map(str, value))}]" if isinstance(value, list) else str(value)

    if not path.is_file():
        return {}
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"{path}: a run's config may hold {_MAX_CONFIG_BYTES >> 20} MiB at most")
    raw = path.read_bytes()
    try:
        return dict(flatten(without_secrets(yaml.load(raw.decode(json.detect_encoding(raw)), yaml.BaseLoader)), ""))
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None


def _read_samples(folder: Path) -> Samples:
    files = sorted(folder.glob("step-*.jsonl"))
    spread = {round(index * (len(files) - 1) / (_SAMPLED_STEPS - 1)) for index in range(_SAMPLED_STEPS) if files}
    samples = {}
    for index in sorted(spread):
        if groups := _read_groups(files[index], _GROUPS_READ):
            # Groups that teach something, or that failed, come first.
            groups.sort(key=lambda group: not any(r.get("advantage") or r.get("failures") for r in group))
            samples[groups[0][0]["step"]] = list(map(_episodes, groups[:_GROUPS_SHOWN]))
    return samples


def _read_evaluation_samples(folder: Path) -> Samples:
    """The same prompts in the first evaluation and in the last, so that they can be compared."""
    files = sorted(folder.glob("step-??????*.jsonl"))
    steps = filter(None, (_read_groups(file, _GROUPS_SHOWN) for file in dict.fromkeys(files[:1] + files[-1:])))
    return {groups[0][0]["step"]: [_episodes(group)[:_EVALUATED_SHOWN] for group in groups] for groups in steps}


def _read_groups(file: Path, count: int) -> list[list[Record]]:
    grouped = itertools.groupby(read_records(file, strict=True), lambda record: record.get("group"))
    return [[_with_paths(row, file) for row in group] for _, group in itertools.islice(grouped, count)]


def _with_paths(row: Record, file: Path) -> Record:
    names = row["images"] if isinstance(row.get("images"), list) else []
    return row | {"images": [file.parent / name for name in names if isinstance(name, str)]}


def _episodes(group: list[Record]) -> list[Episode]:
    episodes: dict[str, Episode] = {}
    for line, record in enumerate(group):
        number = record.get("episode")
        episodes.setdefault(f"line {line}" if number is None else f"{number} {record.get('role')}", []).append(record)
    return list(episodes.values())
