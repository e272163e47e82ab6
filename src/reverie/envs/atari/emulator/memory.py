"""Arrays of records in PyTorch's memory, on any device."""

import numpy as np
import torch
from torch import Tensor

EVERY_ROW = slice(None)


class Records:
    """`raw` is uint8 `[n, itemsize]`. Indexing by a field's name gives a view of it."""

    def __init__(self, raw: Tensor, dtype: np.dtype) -> None:
        self.raw = raw
        self.dtype = dtype

    @classmethod
    def zeros(cls, count: int, dtype: np.dtype, device: torch.device) -> "Records":
        return cls(torch.zeros(count, dtype.itemsize, dtype=torch.uint8, device=device), dtype)

    @classmethod
    def of(cls, array: np.ndarray, device: torch.device) -> "Records":
        raw = array.view(np.uint8).reshape(len(array), -1)
        return cls(torch.tensor(raw, device=device), array.dtype)

    def __getitem__(self, name: str) -> Tensor:
        assert self.dtype.fields is not None
        field, offset = self.dtype.fields[name][:2]
        column = self.raw[:, offset : offset + field.itemsize].view(getattr(torch, field.base.name))
        return column if field.shape else column[:, 0]

    def by_name(self) -> dict[str, Tensor]:
        """Copies of the fields, which outlive a change of the record's layout."""
        return {
            name: self[name].clone(memory_format=torch.contiguous_format) for name in self.dtype.names or ()
        }

    def assign(self, fields: dict[str, Tensor], rows: Tensor | slice = EVERY_ROW) -> None:
        for name in self.dtype.names or ():
            self[name][rows] = fields[name].to(self.raw.device)[rows]
