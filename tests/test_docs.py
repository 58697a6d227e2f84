"""Every link, file, config key and command that the manual names exists."""

import contextlib
import functools
import importlib.util
import io
import pkgutil
import re
from pathlib import Path

import pytest
import yaml

from benchmarks.__main__ import NAMES as BENCHMARKS
from megatron_grpo.cli.main import COMMANDS, main
from megatron_grpo.config import Config
from megatron_grpo.config.binding import child_type

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
DEVELOPER_PAGES = ("architecture.md", "development.md")
FOLDERS = ("benchmarks", "configs", "csrc", "docs", "launch", "megatron_grpo", "scripts", "tests")
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SECTIONS = "|".join(Config.model_fields)
DOTTED_KEY = re.compile(rf"(?<![\w./-])(?:{SECTIONS})(?:\.\w+)+")
FILE_ENDINGS = (".json", ".jsonl", ".md", ".parquet", ".py", ".yaml")
OPTIONAL_PACKAGES = ("openenv", "verifiers")  # only `make test-clients` has them
REMOVED_KEYS = set()  # only the changelog may name these


def code_in(text):
    """The text in backticks, and each line of the examples."""
    lines = [line for _, example in FENCED.findall(text) for line in example.splitlines()]
    return lines + re.findall(r"`([^`]+)`", FENCED.sub("", text))


def found_in_code(pattern, text):
    return [match for code in code_in(text) for match in re.findall(pattern, code)]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors_of(path))


def broken_links(page, text):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", text)):
        name, _, anchor = link.partition("#")
        if not leads_somewhere(page.parent / name if name else page, anchor):
            yield link


def missing_files(page, text):
    paths = found_in_code(rf"(?<![\w./-])(?:\.ci|{'|'.join(FOLDERS)})/[\w./*-]*", text)
    yield from (path for path in paths if not any(ROOT.glob(path)))
    if page.name in DEVELOPER_PAGES:
        for path in set(found_in_code(r"^[\w./*]+(?:\.py|/)$", text)) - set(paths):
            pattern = path if "/" in path.rstrip("/") else f"**/{path}"
            if not any(ROOT.glob(path)) and not any(any((ROOT / folder).glob(pattern)) for folder in FOLDERS):
                yield path


def missing_configs(page, text):
    # A config of the user's own has a dot or a slash in these pages, and a placeholder is in capitals.
    names = found_in_code(r"(?:^|grpo )(?:train|check|verify|eval|submit|serve|fetch) ([a-z][\w-]*)(?: |$)", text)
    for listed in found_in_code(r"^extends: \[?([^\]]+)", text):
        names += [name for name in listed.split(", ") if not name.endswith(".yaml")]
    names += first_column(text, "Recipe")
    yield from (name for name in names if not (ROOT / "configs" / f"{name}.yaml").exists())


def first_column(text, title):
    """The names in backticks in the first column of each table that begins with that title."""
    tables = re.findall(rf"^\| {title} \|.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return [name for cell in cells for name in re.findall(r"`([^`]+)`", cell)]


def is_key(parts):
    kind = Config
    for part in parts:
        kind = child_type(kind, 0 if part == "N" or part.isdigit() else part)
    return kind is not None or parts[0] == "extends"


def keys_in_yaml(value, parents=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, child in items:
        key = (*parents, str(name))
        yield key
        yield from keys_in_yaml(child, key)


def without_other_trainers(text):
    """The page without the cells of its tables that stand under TRL or verl."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        rows = [row.split("|") for row in table.splitlines()]
        ours = [index for index, title in enumerate(rows[0]) if not title.strip().startswith(("TRL", "verl"))]
        text = text.replace(table, "".join(" ".join(row[index] for index in ours) + "\n" for row in rows))
    return text


def unknown_keys(page, text):
    if page.name == "migrating.md":
        text = without_other_trainers(text)
    dotted = {key for key in found_in_code(DOTTED_KEY, text) if not key.endswith(FILE_ENDINGS)}
    dotted.update(key for command, rest in commands_in(text) for key in re.findall(r"[ '](\w[\w.]*)=", rest))
    if page.name == "CHANGELOG.md":
        dotted -= REMOVED_KEYS
    keys = [key.split(".") for key in sorted(dotted)]
    for language, example in FENCED.findall(text):
        if language == "yaml":
            keys += keys_in_yaml(yaml.safe_load(example))
    yield from (".".join(key) for key in keys if not is_key(key))


def commands_in(text):
    """Each subcommand that is called, with the rest of its line."""
    calls = found_in_code(r"(?:megatron-grpo|-m megatron_grpo) ([a-z]+)([^#]*)", text)
    return calls + found_in_code(rf"^({'|'.join(COMMANDS)})( [^#]*)", text)


@functools.cache
def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as usage, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage.getvalue())


def unknown_commands(page, text):
    for command, rest in commands_in(text):
        if command not in COMMANDS:
            yield command
        else:
            yield from (flag for flag in re.findall(r" (--?[a-z][\w-]*)", rest) if flag not in flags_of(command))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    yield from (target for target in found_in_code(r"^make ([a-z][\w-]*)", text) if target not in targets)


def unknown_python_names(page, text):
    yield from (name for name in found_in_code(r"python -m ([\w.]+)", text) if not importlib.util.find_spec(name))
    names = found_in_code(r"\bmegatron_grpo(?:\.\w+)+(?::\w+)?", text)
    for module, imported in found_in_code(r"^from (megatron_grpo[\w.]*) import ([\w, ]+)", text):
        names += [f"{module}:{name.strip()}" for name in imported.split(",")]
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            if error.name not in OPTIONAL_PACKAGES:
                yield name


def unknown_benchmarks(page, text):
    names = " ".join(found_in_code(r"python -m benchmarks ((?:\w+ ?)+)", text)).split()
    yield from (name for name in names + first_column(text, "Benchmark") if name not in BENCHMARKS)


def broken_mentions(text):
    for mention, name, anchor in re.findall(r"((docs/[\w-]+\.\w+)(?:#([\w-]+))?)", text):
        if not leads_somewhere(ROOT / name, anchor):
            yield mention


CHECKS = (
    broken_links,
    missing_files,
    missing_configs,
    unknown_keys,
    unknown_commands,
    unknown_python_names,
    unknown_benchmarks,
)


def faults_of(page, text):
    return [name for check in CHECKS for name in check(page, text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_all_that_a_page_names_exists(page):
    assert faults_of(page, page.read_text(encoding="utf-8")) == []


def test_each_page_that_the_code_mentions_exists():
    endings = (".py", ".yaml", ".sh", ".sbatch")
    files = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in endings]
    files.remove(Path(__file__))
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    assert "docs/" in text
    assert list(broken_mentions(text)) == []


@pytest.mark.parametrize(
    ("page", "text", "fault"),
    [
        ("data.md", "[a](rewards.md), [b](gone.md)", "gone.md"),
        ("data.md", "[a](#mixtures), [b](rewards.md#gone)", "rewards.md#gone"),
        ("data.md", "`launch/slurm.sbatch`, `python scripts/gone.py`", "scripts/gone.py"),
        ("development.md", "`oracle.py`, `gone.py`", "gone.py"),
        ("development.md", "`cli/main.py`, `cli/oracle.py`", "cli/oracle.py"),
        ("data.md", "`train quickstart`, `megatron-grpo train gone`", "gone"),
        ("data.md", "`extends: [gsm8k, algorithms/gone, mine.yaml]`", "algorithms/gone"),
        ("data.md", "| Recipe | a |\n| --- | --- |\n| `gsm8k`, `gone` | b |\n", "gone"),
        ("data.md", "`rewards.0.weight`, `train.jsonl`, `train.gone: 1`", "train.gone"),
        ("data.md", "`megatron-grpo train my.yaml seed=1 gone=2`", "gone"),
        ("data.md", "```yaml\nrewards: [{kwargs: {any: 1}, gone: 2}]\n```", "rewards.0.gone"),
        ("migrating.md", "| Here | verl |\n| --- | --- |\n| `data.gone` | `data.train_files` |\n", "data.gone"),
        ("data.md", "`megatron-grpo gone`", "gone"),
        ("data.md", "```sh\nmegatron-grpo export runs/a b --best --full\n```", "--full"),
        ("data.md", "`make test`, `make gone`", "gone"),
        ("data.md", "`python -m benchmarks.gone`", "benchmarks.gone"),
        ("data.md", "`megatron_grpo.train`, `megatron_grpo.rewards.gone`", "megatron_grpo.rewards.gone"),
        ("data.md", "`from megatron_grpo.config import load_config, gone`", "megatron_grpo.config:gone"),
        ("data.md", "`python -m benchmarks head gone --rounds 3`", "gone"),
        ("data.md", "| Benchmark | a |\n| --- | --- |\n| `head`, `gone` | b |\n", "gone"),
    ],
)
def test_a_planted_fault_is_found(page, text, fault):
    assert faults_of(ROOT / "docs" / page, text) == [fault]


def test_a_planted_mention_is_found():
    text = "See docs/data.md#mixtures, docs/data.md#gone and docs/gone.md."
    assert list(broken_mentions(text)) == ["docs/data.md#gone", "docs/gone.md"]
