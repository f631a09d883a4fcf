"""Most models never need a pager, whose ring and threads take memory, so it is made on demand."""

from typing import cast

from offload.devices.interface import Gpu
from offload.memory.governor import Governor
from offload.memory.paging.pager import Pager
from offload.memory.paging.stripes import Scratch


class LazyPager:
    """Makes a model's one pager when it is first asked for."""

    def __init__(self, governor: Governor, scratch: Scratch, gpu: Gpu | None) -> None:
        """`gpu` is given if the model's activations are on it."""
        self._governor, self.scratch, self._gpu = governor, scratch, gpu

    @property
    def pager_if_any(self) -> Pager | None:
        return cast(Pager | None, self._governor.pager)

    @property
    def pager(self) -> Pager:
        self._governor.require_open()
        return self.pager_if_any or Pager(self._governor, self.scratch, self._gpu)
