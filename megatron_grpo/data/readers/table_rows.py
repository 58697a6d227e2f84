"""Rows from Parquet files and hub data sets. A row's number stands in for its line."""

import re
from pathlib import Path
from typing import Any

from megatron_grpo.data.prompts import Rows
from megatron_grpo.data.readers.arrow_values import arrow_rows
from megatron_grpo.data.readers.parquet_size import MAX_ROWS, check_size
from megatron_grpo.errors import InputError

_BATCH = 1024  # rows


def read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_size(path, file)
            yield from enumerate(arrow_rows(file.iter_batches(_BATCH)), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: cannot read this as Parquet: {error}") from None


def read_hub(source: str) -> Rows:
    """`hub:NAME`, `hub:NAME:SPLIT` or `hub:NAME:SUBSET:SPLIT`. A split may be sliced, as in train[:1000]."""
    name, *rest = re.split(r":(?![^\[]*\])", source.removeprefix("hub:"))
    if not name or len(rest) > 2 or not all(rest):
        raise InputError(f"{source}: write hub:NAME, hub:NAME:SPLIT or hub:NAME:SUBSET:SPLIT")
    try:
        import datasets
    except ImportError:
        raise InputError(f"{source}: hub data sets need `pip install datasets`") from None
    try:
        table = datasets.load_dataset(name, rest[0] if len(rest) == 2 else None, split=rest[-1] if rest else "train")
    except Exception as error:
        raise InputError(f"{source}: cannot load this data set: {error}") from error
    return read_dataset(table, source)


def read_dataset(table: Any, source: str) -> Rows:
    """`table` is a `datasets.Dataset`."""
    if len(table) > MAX_ROWS:
        raise InputError(f"{source}: a data set may hold {MAX_ROWS:,} rows at most; slice it, as in train[:1000000]")
    return enumerate(arrow_rows(table.with_format("arrow").iter(_BATCH)), 1)
