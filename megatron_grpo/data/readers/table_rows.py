"""Rows from Parquet files and hub data sets. A row's number stands in for its line."""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from megatron_grpo.data.prompt_format import fold
from megatron_grpo.data.prompts import Rows
from megatron_grpo.data.readers.arrow_values import arrow_rows
from megatron_grpo.data.readers.text_files import MAX_FILE_BYTES
from megatron_grpo.errors import InputError

_BATCH, _BINARY_BATCH = 1024, 16  # rows
_BUFFER_BYTES = 1 << 20  # without a buffer, all of a row group is read at once
MAX_ROWS = 50_000_000
MAX_EXPANSION = 10_000  # from the file to memory, once that is past _SMALL_BYTES; a shared system prompt gives 4,000
_SMALL_BYTES = 1 << 30
_ROW_BYTES, _VALUE_BYTES = 256, 64  # about what Python adds
_PREFIX_BATCH = 64  # rows


def read_parquet(path: Path, with_images: Container[str] = ()) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            check_size(path, file, with_images)
            yield from enumerate(arrow_rows(file.iter_batches(_batch_rows(file.schema_arrow))), 1)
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
    return enumerate(arrow_rows(table.with_format("arrow").iter(_batch_rows(table.data.schema))), 1)


def _batch_rows(schema: Any) -> int:
    return _BINARY_BATCH if any("binary" in str(field.type) for field in schema) else _BATCH


def check_size(path: Path, file: Any, with_images: Container[str] = ()) -> None:
    """Refuse a `ParquetFile` that would expand too far. Its metadata counts a repeated value only once."""
    metadata = file.metadata
    if metadata.num_rows > MAX_ROWS:
        raise InputError(f"{path}: a Parquet file may hold {MAX_ROWS:,} rows at most")
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    columns = [index for index, column in enumerate(metadata.schema) if not _holds_images(column, with_images)]
    chunks = [group.column(index) for group in groups for index in columns]
    overhead = metadata.num_rows * _ROW_BYTES + sum(chunk.num_values for chunk in chunks) * _VALUE_BYTES
    allowed = max(_SMALL_BYTES, MAX_EXPANSION * path.stat().st_size)

    def require(size: int) -> None:
        if size > MAX_FILE_BYTES or size + overhead > allowed:
            raise InputError(
                f"{path}: a Parquet file may expand {MAX_EXPANSION:,} times, to {MAX_FILE_BYTES >> 30} GiB at most; "
                "a value that is repeated counts each time"
            )

    require(sum(chunk.total_uncompressed_size for chunk in chunks))  # measuring takes this much
    size = 0
    for part in _text_bytes(path, metadata, columns):
        size += part
        require(size)


def _holds_images(column: Any, with_images: Container[str]) -> bool:
    is_binary = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
    return is_binary and fold(column.path.partition(".")[0]) in with_images


def _text_bytes(path: Path, metadata: Any, columns: list[int]) -> Iterator[int]:
    from pyarrow.parquet import ParquetFile

    texts = [index for index in columns if metadata.schema.column(index).physical_type == "BYTE_ARRAY"]
    with (
        ParquetFile(path, metadata=metadata) as plain,
        ParquetFile(path, metadata=metadata, read_dictionary=texts) as coded,
    ):
        for group in range(metadata.num_row_groups):
            for index in columns:
                chunk = metadata.row_group(group).column(index)
                if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
                    yield chunk.num_values * metadata.schema.column(index).length
                elif chunk.physical_type != "BYTE_ARRAY":
                    continue
                elif "DELTA_BYTE_ARRAY" in chunk.encodings:  # each value repeats the start of the one before
                    yield from (batch.nbytes for batch in plain.reader.iter_batches(_PREFIX_BATCH, [group], [index]))
                elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
                    column = coded.reader.read_row_group(group, [index]).column(0)
                    yield from map(_decoded_bytes, column.chunks)
                else:
                    yield chunk.total_uncompressed_size


def _decoded_bytes(array: Any) -> int:
    """The decoded size of an array that has one leaf, which is dictionary-encoded."""
    import pyarrow
    import pyarrow.compute

    if isinstance(array, pyarrow.DictionaryArray):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return int(pyarrow.compute.sum(lengths).as_py() or 0)
    if isinstance(array, pyarrow.ExtensionArray):
        return _decoded_bytes(array.storage)
    if isinstance(array, pyarrow.StructArray):
        return _decoded_bytes(array.field(0))
    return _decoded_bytes(array.values) if array.type.num_fields else int(array.nbytes)
