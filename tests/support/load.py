"""A stand-in for the load that other programs put on the processor."""

from types import SimpleNamespace


class OtherPrograms:
    def __init__(self):
        self.busy_cores = 0.0
        self.readings = 0

    def meter(self):
        """Returns a stand-in for a `LoadMeter` that has run for long enough."""
        return SimpleNamespace(seconds=1.0, busy_cores=self._read)

    def _read(self):
        self.readings += 1
        return self.busy_cores
