"""Cuts a recording down to the steps that put its token in the cache."""

from dataclasses import replace
from typing import Any

from offload.graph.layout import lay_out
from offload.graph.steps import Buffer, Recording, SelectKeys, Step, Value


def only_caching(source: Recording) -> Recording:
    """Returns a recording that leaves the cache as the source does, and gives None. Of a model's
    last layer, that leaves little more than the projections of keys and values."""
    needed, steps = set[Buffer](), list[Step]()
    for step in reversed(source.steps):
        if _writes_cache(step) or any(each.buffer in needed for each in step.outs):
            needed |= {each.buffer for each in step.ins if type(each) is Value}
            steps.insert(0, step)
    copies = dict[Buffer, Buffer]()  # Laying out moves buffers, and the source's must stay.

    def own(value: Any) -> Any:
        if type(value) is not Value or not value.buffer.is_in_arena:
            return value
        return value._replace(buffer=copies.setdefault(value.buffer, Buffer(value.buffer.nbytes)))

    recording = Recording(
        source.device,
        [replace(e, outs=(*map(own, e.outs),), ins=(*map(own, e.ins),)) for e in steps],
        inputs={index: own(each) for index, each in source.inputs.items()},
        cache=source.cache,
        forms=source.forms,
        lengths={index: own(each) for index, each in source.lengths.items()},
        settings=source.settings,
    )
    recording.kept = [e for step in recording.steps if type(step) is SelectKeys for e in step.outs]
    lay_out(recording)
    return recording


def _writes_cache(step: Step) -> bool:
    is_state = any(each.buffer.state for each in step.outs)
    return is_state or not step.outs or type(step) is SelectKeys
