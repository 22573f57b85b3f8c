"""Quantizing a checkpoint, a few blocks of rows at a time."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from planner.spec.tables import DataType, row_bytes
from quant.codec import check_bounds, encode, stored_dtype
from quant.report import QuantReport, squared_error, squared_sum, table_report
from quant.sources import FloatTable, stored_blocks
from quant.widths import TableName, Width, resolve_widths
from sharding.checkpoint.manifest import Key, Manifest, Stored
from sharding.checkpoint.reading import Checkpoint
from sharding.checkpoint.rewriting import Progress, first_keys, write_checkpoint
from sharding.checkpoint.saving import name_in_file
from sharding.checkpoint.tensor_files import Source
from sharding.state.boxes import Box, box_shape, whole_box

StrPath = str | os.PathLike[str]


def saved_widths(path: StrPath) -> dict[str, DataType]:
    """Return the type of each table in a checkpoint, fit for `per_table_weight_dtype`."""
    with Checkpoint(path) as checkpoint:
        tables = checkpoint.manifest.tables.values()
        return {str(TableName(t.collection, t.table)): DataType[t.data_type] for t in tables}


def quantize_checkpoint(
    path: StrPath,
    out: StrPath,
    *,
    quantization_dtype: Width = torch.qint8,
    per_table_weight_dtype: Mapping[str, Width] | None = None,
) -> QuantReport:
    """Write to the folder `out` what saving the quantized model would, and return the errors.

    It needs no model or process group. Dense tensors and extras are kept, and optimizers dropped.
    """
    with Checkpoint(path) as checkpoint:
        return write_quantized(
            checkpoint, Path(out), quantization_dtype, per_table_weight_dtype, lambda _: lambda _: 0
        )


def stored_tables(checkpoint: Checkpoint) -> dict[Key, FloatTable]:
    """Return a checkpoint's tables, each under the first of its names."""
    manifest, first, tables = checkpoint.manifest, first_keys(checkpoint.manifest), {}
    for name, facts in manifest.tables.items():
        key, data_type = first[Key(name)], DataType[facts.data_type]
        label = TableName(facts.collection, facts.table)
        if data_type.is_quantized:
            raise ValueError(
                f"table '{label}' of {checkpoint.folder} is already {data_type.name}; give the "
                f"checkpoint of the float model"
            )
        rows, dim = manifest.tensors[key].shape
        blocks = partial(stored_blocks, checkpoint, key, range(rows))
        tables[key] = FloatTable(label, rows, dim, data_type, blocks)
    if not tables:
        raise ValueError(f"{checkpoint.folder} has no table of an embedding collection to quantize")
    return tables


def check_target(checkpoint: Checkpoint, out: Path) -> None:
    """Raise if writing to `out` would destroy the float tables."""
    if out.exists() and out.samefile(checkpoint.folder):
        raise ValueError(f"{out} is the float checkpoint, which would be lost; give another folder")


def write_quantized(
    checkpoint: Checkpoint,
    out: Path,
    default: Width,
    per_table: Mapping[str, Width] | None,
    progress: Progress,
) -> QuantReport:
    """Do the work of `quantize_checkpoint`."""
    check_target(checkpoint, out)
    tables, first = stored_tables(checkpoint), first_keys(checkpoint.manifest)
    widths = resolve_widths([table.name for table in tables.values()], default, per_table)
    encoders = {key: _Encoder(checkpoint, key, t, widths[t.name]) for key, t in tables.items()}
    facts = {
        name: each._replace(data_type=encoders[first[Key(name)]].data_type.name)
        for name, each in checkpoint.manifest.tables.items()
    }
    outline, sources = replace(_weights_alone(checkpoint.manifest), tables=facts), []
    for key in dict.fromkeys(first[key] for key in outline.tensors):
        shape, dtype, _ = encoders[key].stored if key in encoders else outline.tensors[key]
        fetch = encoders[key].fetch if key in encoders else checkpoint.fetcher(key)
        if all(box := whole_box(shape)):
            sources.append((key, Source(name_in_file(key, box), dtype, box, fetch)))
    retyped = {key: encoder.stored for key, encoder in encoders.items()}
    write_checkpoint(out, outline, {0: sources}, progress, retyped)
    return QuantReport(
        tuple(table_report(e.table, e.data_type, e.error, e.size) for e in encoders.values())
    )


def _weights_alone(manifest: Manifest) -> Manifest:
    return replace(
        manifest,
        tensors={key: each for key, each in manifest.tensors.items() if not key.state},
        values={key: each for key, each in manifest.values.items() if not key.state},
        groups=[],
    )


class _Encoder:
    """Gives a stored table's rows in another type, and adds up their squared error and size."""

    def __init__(
        self, checkpoint: Checkpoint, key: Key, table: FloatTable, data_type: DataType
    ) -> None:
        self._checkpoint, self._key, self.table, self.data_type = checkpoint, key, table, data_type
        dtype = stored_dtype(data_type)
        self.stored = Stored(
            (table.rows, row_bytes(data_type, table.dim) // dtype.itemsize), dtype, ()
        )
        self.error = self.size = 0.0

    def fetch(self, box: Box) -> Tensor:
        result = torch.empty(box_shape(box), dtype=self.stored.dtype, device="cpu")
        for first_row, values, bounds in stored_blocks(self._checkpoint, self._key, box[0]):
            check_bounds(bounds, self.table.name.name, first_row, self.data_type)
            stored = encode(values, self.data_type, bounds)
            result[first_row - box[0].start :][: len(stored)] = stored
            self.error += squared_error(values, stored, self.data_type)
            self.size += squared_sum(values)
        return result
