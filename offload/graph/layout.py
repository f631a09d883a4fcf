"""Orders a recording's steps, and gives its buffers their places in one arena."""

from collections import defaultdict
from collections.abc import Iterable

from offload.base.sizes import round_up
from offload.graph.narrowing import narrow_steps
from offload.graph.steps import (
    AddLora,
    Along,
    Buffer,
    Collect,
    Experts,
    Map,
    Matmul,
    Recording,
    Step,
    Value,
    WeightCall,
)

_ALIGNMENT = 256
_GROUPED = (Matmul, AddLora)  # Neighbours of one of these kinds may run at once.


def lay_out(recording: Recording) -> None:
    """Drops the work whose results go unused. For the CPU it also places the buffers."""
    needed = _buffers(recording.lasting)
    steps, is_on_cpu = _without_idle(recording.steps, needed), recording.device.type == "cpu"
    recording.weight_calls = [each for each in steps if isinstance(each, WeightCall)]
    recording.steps = _gather_matmuls(steps) if is_on_cpu else _overlap_experts(steps)
    narrow_steps(recording)
    for given in (recording.inputs, recording.lengths):
        for index in [index for index, value in given.items() if value.buffer not in needed]:
            del given[index]
    if is_on_cpu:
        _place_buffers(recording)


def _place_buffers(recording: Recording) -> None:
    """Reuses a buffer's place after its last use."""
    steps = recording.steps
    last_use = {buffer: place for place, step in enumerate(steps) for buffer in _touched(step)}
    last_use |= dict.fromkeys(_buffers(recording.lasting), len(steps))
    free, placed, leaving = defaultdict[int, list[int]](list), set[Buffer](), list[Buffer]()

    def give_place(buffer: Buffer) -> None:
        if buffer not in placed:
            placed.add(buffer)
            size = round_up(buffer.nbytes, _ALIGNMENT)
            if free[size]:
                buffer.start = free[size].pop()
            else:
                buffer.start = recording.arena_bytes
                recording.arena_bytes += size

    for buffer in _buffers([*recording.inputs.values(), *recording.lengths.values()]):
        give_place(buffer)
    for place, step in enumerate(steps):
        if not (type(step) in _GROUPED and type(steps[place - 1]) is type(step)):
            for buffer in leaving:
                free[round_up(buffer.nbytes, _ALIGNMENT)].append(buffer.start)
            leaving.clear()
        for buffer in _touched(step):
            give_place(buffer)
            if last_use[buffer] == place:
                leaving.append(buffer)
    for buffer in _buffers(recording.lasting):
        give_place(buffer)


def _buffers(operands: Iterable[object]) -> dict[Buffer, None]:
    """Returns the operands' buffers that lie in the arena, as an ordered set."""
    values = (each for each in operands if type(each) is Value)
    return dict.fromkeys(each.buffer for each in values if each.buffer.is_in_arena)


def _touched(step: Step) -> dict[Buffer, None]:
    return _buffers((*step.ins, *step.outs))


def _without_idle(steps: list[Step], needed: dict[Buffer, None]) -> list[Step]:
    """Returns the steps whose results are needed, and adds to `needed` all that they read."""
    kept = []
    for step in reversed(steps):
        is_needed = any(each.buffer in needed or each.buffer.state for each in step.outs)
        if is_needed or not step.outs or isinstance(step, WeightCall):
            needed |= _buffers(step.ins)
            kept.append(step)
    return kept[::-1]


def _gather_matmuls(steps: list[Step]) -> list[Step]:
    """Moves a matmul up to the one before, past small steps that it does not need. They then share
    one barrier of the threads, or one transfer of their input from the GPU. The steps that add
    adapters to their results are gathered in the same way."""
    ordered: list[Step] = []
    for step in steps:
        place, kind = len(ordered), type(step)
        if kind in _GROUPED:
            read, passed = _buffers(step.ins), {Map, Along, AddLora} - {kind}
            while place and type(last := ordered[place - 1]) in passed:
                if any(each.buffer in read for each in last.outs):
                    break
                place -= 1
            if not (place and type(ordered[place - 1]) is kind):
                place = len(ordered)
        ordered.insert(place, step)
    return ordered


def _overlap_experts(steps: list[Step]) -> list[Step]:
    """Starts each layer of experts as soon as it is routed, and ends it after the matmuls that do
    not need it, such as a shared expert's. It gathers matmuls too."""
    ordered: list[Step] = []
    for step in steps:
        put_off: list[Step] = []
        if type(step) is Experts:
            needed: list[Step] = [step]
            while ordered and _is_movable(last := ordered[-1]) and not _writes(last, step.ins[:1]):
                is_needed = any(_must_precede(last, each) for each in needed)
                (needed if is_needed else put_off).insert(0, ordered.pop())
            ordered += needed[:-1]
        ordered += [step, *put_off]
    ordered = _gather_matmuls(_join_by_input(ordered))
    for place, step in reversed(list(enumerate(ordered))):
        if type(step) is Experts:
            end = place + 1
            for later, other in enumerate(ordered[end:], end + 1):
                if not _is_movable(other) or _must_precede(step, other):
                    break
                end = later if type(other) is Matmul else end
            ordered.insert(end, Collect(step.outs, (*step.ins[:3], *step.outs)))
    return ordered


def _join_by_input(steps: list[Step]) -> list[Step]:
    """Moves a matmul up to an earlier one of the same input, whose launch it then shares."""
    ordered: list[Step] = []
    for step in steps:
        place = len(ordered)
        for earlier in range(place, 0, -1) if type(step) is Matmul else ():
            if not _is_movable(last := ordered[earlier - 1]) or _must_precede(last, step):
                break
            if type(last) is Matmul and last.ins[0].buffer is step.ins[0].buffer:
                place = earlier
                break
        ordered.insert(place, step)
    return ordered


def _is_movable(step: Step) -> bool:
    return type(step) in (Map, Along, Matmul) and not step.states


def _writes(step: Step, operands: Iterable[object]) -> bool:
    return any(each.buffer in _buffers(operands) for each in step.outs)


def _must_precede(step: Step, later: Step) -> bool:
    return _writes(step, (*later.ins, *later.outs)) or _writes(later, step.ins)
