"""Most models never need a pager, whose ring and threads take memory, so it is made on demand."""

from offload.devices.interface import Gpu
from offload.memory.governor import Governor
from offload.memory.paging.pager import Pager
from offload.memory.paging.stripes import Scratch


class LazyPager:
    """Makes a model's one pager when it is first asked for."""

    def __init__(self, governor: Governor, scratch: Scratch, gpu: Gpu | None) -> None:
        """`gpu` is given if the model's activations are on it."""
        self._governor, self.scratch, self._gpu = governor, scratch, gpu
        self._pager: Pager | None = None

    @property
    def pager_if_any(self) -> Pager | None:
        return None if self._governor.is_closed else self._pager

    @property
    def pager(self) -> Pager:
        self._governor.require_open()
        if self._pager is None:
            pager = Pager(self._governor, self.scratch, self._gpu)
            self._governor.add(pager)
            self._pager = pager
        return self._pager
