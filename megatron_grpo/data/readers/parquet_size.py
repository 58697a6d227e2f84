"""Measure what a Parquet file would expand to, without expanding it.

Its metadata counts a repeated value once, so a few kilobytes may stand for gigabytes.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_grpo.data.readers.text_files import MAX_FILE_BYTES
from megatron_grpo.errors import InputError

MAX_ROWS = 50_000_000
MAX_EXPANSION = 10_000  # from the file to memory, once that is past _SMALL_BYTES; a shared system prompt gives 4,000
_SMALL_BYTES = 1 << 30
_ROW_BYTES, _VALUE_BYTES = 256, 64  # about what Python adds
_PREFIX_BATCH = 64  # rows


def check_size(path: Path, file: Any) -> None:
    """`file` is a `ParquetFile`."""
    metadata = file.metadata
    if metadata.num_rows > MAX_ROWS:
        raise InputError(f"{path}: a Parquet file may hold {MAX_ROWS:,} rows at most")
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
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
    for part in _text_bytes(path, metadata):
        size += part
        require(size)


def _text_bytes(path: Path, metadata: Any) -> Iterator[int]:
    from pyarrow.parquet import ParquetFile

    columns = range(metadata.num_columns)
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
    """Of an array with one leaf, which is dictionary-encoded."""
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
