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
from quant.float_tables import FloatTable, checkpoint_blocks, checkpoint_tables
from quant.report import QuantReport, TableReport, squared_error, squared_sum, table_report
from quant.widths import TableName, Width, resolve_widths
from sharding.checkpoint.commit import write_checkpoint
from sharding.checkpoint.format import Key, TensorMetadata
from sharding.checkpoint.locations import locate
from sharding.checkpoint.reader import Checkpoint, Progress, ignore_progress
from sharding.checkpoint.writer import WriteItem
from sharding.tables.boxes import Box, box_shape, whole_box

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
        check_target(checkpoint, out)
        quantizer = CheckpointQuantizer(checkpoint, quantization_dtype, per_table_weight_dtype)
        return quantizer.write(out)


def check_target(checkpoint: Checkpoint, out: StrPath) -> None:
    """Raise if writing to `out` would destroy the float tables."""
    source, target = checkpoint.folder, locate(out)
    if isinstance(source, Path) and isinstance(target, Path):
        is_source = target.exists() and target.samefile(source)
    else:
        is_source = str(target / "") == str(source / "")
    if is_source:
        raise ValueError(
            f"{target} is the float checkpoint, which would be lost; give another folder"
        )


class CheckpointQuantizer:
    """The quantized form of a float checkpoint. Its tables are encoded as they are written."""

    def __init__(
        self, checkpoint: Checkpoint, default: Width, per_table: Mapping[str, Width] | None
    ) -> None:
        manifest, tables = checkpoint.manifest, checkpoint_tables(checkpoint)
        widths = resolve_widths([table.name for table in tables.values()], default, per_table)
        self._aliases = manifest.aliases()
        self._encoders = {
            key: _TableEncoder(checkpoint, key, table, widths[table.name])
            for key, table in tables.items()
        }
        self._items: list[WriteItem] = []
        tensors, saved_tables = {}, dict(manifest.tables)
        for key, tensor in manifest.tensors.items():
            if key.state:
                continue
            encoder = self._encoders.get(self._aliases.get(key, key))
            tensor = tensors[key] = encoder.tensor if encoder else tensor
            if encoder and key.name in saved_tables:
                data_type = encoder.data_type.name
                saved_tables[key.name] = saved_tables[key.name]._replace(data_type=data_type)
            if key not in self._aliases and all(tensor.shape):
                read = encoder.read if encoder else partial(checkpoint.read, key)
                self._items.append(WriteItem(key, tensor.dtype, whole_box(tensor.shape), read))
        values = {key: value for key, value in manifest.values.items() if not key.state}
        self._draft = replace(
            manifest, tensors=tensors, values=values, tables=saved_tables, groups=[]
        )

    @property
    def nbytes(self) -> int:
        """The bytes of the tensors that `write` writes."""
        return sum(item.nbytes for item in self._items)

    def write(self, out: StrPath, progress: Progress = ignore_progress) -> QuantReport:
        """Write the checkpoint to the folder `out`, and return the errors. Call it once."""
        write_checkpoint(locate(out), self._draft, self._aliases, {0: self._items}, progress)
        return QuantReport(tuple(encoder.report() for encoder in self._encoders.values()))


class _TableEncoder:
    """Reads a saved table's rows in another type, and adds up their error."""

    def __init__(
        self, checkpoint: Checkpoint, key: Key, table: FloatTable, data_type: DataType
    ) -> None:
        self._checkpoint, self._key, self._table, self.data_type = checkpoint, key, table, data_type
        dtype = stored_dtype(data_type)
        columns = row_bytes(data_type, table.dim) // dtype.itemsize
        self.tensor = TensorMetadata((table.rows, columns), dtype)
        self._squared_error = self._squared_values = 0.0

    def read(self, box: Box) -> Tensor:
        result = torch.empty(box_shape(box), dtype=self.tensor.dtype, device="cpu")
        for first_row, values, bounds in checkpoint_blocks(self._checkpoint, self._key, box[0]):
            check_bounds(bounds, self._table.name.name, first_row, self.data_type)
            stored = encode(values, self.data_type, bounds)
            result[first_row - box[0].start :][: len(stored)] = stored
            self._squared_error += squared_error(values, stored, self.data_type)
            self._squared_values += squared_sum(values)
        return result

    def report(self) -> TableReport:
        return table_report(self._table, self.data_type, self._squared_error, self._squared_values)
