"""Turn what a config names (files, folders, globs, hub and generated data) into rows."""

import glob
import os
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from megatron_grpo.config.sections.base import did_you_mean
from megatron_grpo.config.sections.data import Sources
from megatron_grpo.data.prompt_format import fold
from megatron_grpo.data.prompts import Rows
from megatron_grpo.data.readers.csv_rows import read_csv
from megatron_grpo.data.readers.generated import generate
from megatron_grpo.data.readers.json_rows import read_json
from megatron_grpo.data.readers.object_rows import read_object
from megatron_grpo.data.readers.table_rows import read_hub, read_parquet
from megatron_grpo.data.readers.text_files import MAX_FILE_BYTES, read_head
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.passed_objects import is_object

_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def open_sources(
    sources: Sources, *choices: Sequence[str], with_images: Container[str] = ()
) -> Iterator[tuple[str, Rows]]:
    """Each source's name and rows. Every row must have the columns of one of the `choices`.

    The images in the columns `with_images`, by folded name, will not stay in memory.
    """
    for source in [sources] if isinstance(sources, str) else sources:
        if source.startswith("generated:"):
            yield source, enumerate(generate(source), 1)
        elif source.startswith("hub:"):
            yield source, read_hub(source)
        elif is_object(source):
            yield source, read_object(source, with_images)
        else:
            for path in find_files(Path(source)):
                yield str(path), _read_file(path, _columns_of(path, choices, with_images), with_images)


def _extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(path: Path) -> list[Path]:
    if os.path.isdir(path):
        files = [file for file in path.iterdir() if _extension(file) in _EXTENSIONS and not file.name.startswith(".")]
        if not files:
            raise InputError(f"{path}: this folder has no {', '.join(_EXTENSIONS)} file")
        splits = {
            split for file in files for split in re.findall(r"(?<![a-z])(train|test)(?![a-z])", file.name.lower())
        }
        if len(splits) > 1:
            raise InputError(f"{path}: this folder has both train and test files; name some, as in {path}/train*")
        return sorted(files)
    if os.path.exists(path):
        return [path]
    # The part that exists is taken literally: a folder's name may have brackets in it.
    root = next(parent for parent in path.parents if os.path.isdir(parent))
    pattern = path.relative_to(root)
    if not re.search(r"[*?\[]", str(pattern)):
        hint = did_you_mean(pattern.parts[0], os.listdir(root))
        if not hint and not path.suffix:
            hint = "; a data set on the Hugging Face hub is written hub:OWNER/NAME:SPLIT"
        raise InputError(f"{path}: no such file{hint}")
    matches = (root / match for match in glob.glob(str(pattern), root_dir=root, recursive=True))
    if not (files := sorted(match for match in matches if match.is_file())):
        raise InputError(f"{path}: no file matches")
    return files


def _columns_of(path: Path, choices: Sequence[Sequence[str]], with_images: Container[str]) -> Sequence[str]:
    """A reader finds the header or the layout of a file by its columns, so each choice takes a reading of its own."""
    for columns in choices[:-1]:
        with suppress(InputError):
            if any(set(columns) <= set(map(fold, row)) for _, row in islice(_read_file(path, columns, with_images), 1)):
                return columns
    return choices[-1]


def _read_file(path: Path, columns: Sequence[str], with_images: Container[str]) -> Rows:
    if not path.is_file():
        raise InputError(f"{path}: not a regular file")
    extension = _extension(path)
    if path.stat().st_size > MAX_FILE_BYTES and extension != ".parquet":  # whose limit leaves images out
        raise InputError(f"{path}: a prompt file may hold {MAX_FILE_BYTES >> 30} GiB at most")
    head = read_head(path)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: this is a Git LFS pointer, not the data; run git lfs pull")
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path}: this is a spreadsheet or a zip archive; save the table as CSV, or unpack it")
    if extension == ".parquet":
        return read_parquet(path, with_images)
    if extension in (".csv", ".tsv", ".txt"):  # a spreadsheet saves tab-separated text as .txt
        return read_csv(path, columns, "," if extension == ".csv" else "\t")
    if extension in _EXTENSIONS:
        return read_json(path, columns)
    raise InputError(f"{path}: its name must tell its format, as one of {', '.join(_EXTENSIONS)}, with any .gz")
