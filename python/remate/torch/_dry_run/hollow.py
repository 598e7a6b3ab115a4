"""Tensors whose values are not known. They all point to the same pages, which nothing writes to."""

import mmap
import warnings

import torch

from remate.torch._compat import private
from remate.torch._layout import Layout

_MARK = "remate_is_hollow"
_MAP_NORESERVE = 0x4000
_CPU = torch.device("cpu")


def _zero_pages(size: int) -> torch.Tensor:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        pages = mmap.mmap(-1, size, flags)  # so that an extension's own kernel can write to them
    except OSError:  # a limit on the process's data counts only the pages that can be written
        pages = mmap.mmap(-1, size, flags, mmap.PROT_READ)
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(pages, dtype=torch.uint8)


class Hollows:
    def __init__(self) -> None:
        self._zeros = torch.empty(0, dtype=torch.uint8, device=_CPU)

    def storage(self, size: int) -> torch.UntypedStorage:
        """Code that reads it behind the dispatcher sees zeros."""
        if size == 0:
            return torch.UntypedStorage(0, device=_CPU)
        if size > len(self._zeros):
            self._zeros = _zero_pages(size)
        storage = private.storage_at(self._zeros.data_ptr(), size, _CPU)
        vars(storage)[_MARK] = self._zeros
        return storage

    def tensor(self, layout: Layout, size: int | None = None, offset: int = 0) -> torch.Tensor:
        """`size` is its storage's."""
        return view_of(self.storage(layout.bytes if size is None else size), layout, offset)

    def forget(self, storage: torch.UntypedStorage) -> None:
        """A write to this real one has been skipped."""
        vars(storage).setdefault(_MARK, None)

    def is_known(self, tensor: torch.Tensor) -> bool:
        return _MARK not in vars(tensor.untyped_storage())


def view_of(storage: torch.UntypedStorage, layout: Layout, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=layout.dtype, device=_CPU)
    return tensor.set_(storage, offset, layout.shape, layout.strides)
