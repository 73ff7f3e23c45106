"""Reads the rows of a Parquet file, as the values that the same rows would have in JSON."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import jaxrefit as jr

_BATCH_ROWS = 64  # Few, so that a file of long rows is refused before much of it is decoded.


def decoded_size(file: Path, max_bytes: int) -> int:
    """The bytes that the rows take in memory. The count stops once it is above `max_bytes`."""
    with _opened(file) as parquet:
        metadata = parquet.metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        stated = sum(group.total_byte_size for group in groups)
        if stated > max_bytes:
            return stated
        # The stated size counts a repeated value once, so only decoding gives the real one.
        size = 0
        for batch in parquet.iter_batches(_BATCH_ROWS):
            size += max(batch.get_total_buffer_size(), batch.num_rows)
            if size > max_bytes:
                break
        return size


def read_records(file: Path) -> Iterator[list[tuple[str, Any]]]:
    """For each row, the name and the value of each column."""
    with _opened(file) as parquet:
        for batch in parquet.iter_batches(_BATCH_ROWS):
            names = batch.schema.names
            columns = [_values(column) for column in batch.columns]
            for row in zip(*columns, strict=True):
                yield list(zip(names, row, strict=True))


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with file.open("rb") as stream:
            yield pq.ParquetFile(stream, page_checksum_verification=True)
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise jr.RefitError(
            f"{file}: cannot read it as Parquet: {str(error).rstrip('. ')}. Check that the "
            "download is complete, and is not a Git LFS pointer."
        ) from None


def _values(column: pa.Array) -> list[Any]:
    return _with_plain_floats(column).to_pylist(maps_as_pydicts="strict")


def _with_plain_floats(array: pa.Array) -> pa.Array:
    """Makes NaN a missing value, and keeps the float32 0.1 from reading as 0.10000000149."""
    if pa.types.is_struct(array.type) and array.type.num_fields:
        children = [_with_plain_floats(child) for child in array.flatten()]
        names = [field.name for field in array.type]
        return pa.StructArray.from_arrays(children, names, mask=array.is_null())
    if pa.types.is_float32(array.type):
        array = array.cast(pa.string()).cast(pa.float64())
    if pa.types.is_float64(array.type):
        return pc.if_else(pc.is_finite(array), array, None)
    return array
