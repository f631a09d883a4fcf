"""ModelOpt's stacks of experts for Llama 4 and gpt-oss, which have inputs before outputs.

Their codes and scales are the transposes of a linear layer's. So each expert's are transposed after
a read, and then joined as a linear layer's are.
"""

import math

import numpy

from offload.storage.assembly import Assembly, Bytes
from offload.storage.files import StoredTensor
from offload.storage.scaled.parts import Parts, assembled
from offload.storage.scaled.schemes import SchemesOf, join_by_scheme

_BAND = 256  # stored rows that are transposed at a time, within the cache


def join_stack_by_input(parts: Parts, key: str, schemes_of: SchemesOf) -> None:
    codes, scales = parts.take(key, shape=(-1, -1, -1)), parts.take(f"{key}_weight_scale")
    experts, _, outputs = codes.shape
    schemes = [each for each in schemes_of(key) if each.tile[0] in (1, None)]
    if scales.shape == (experts,):
        # ModelOpt's channels are the first size of a tensor, so here they are the experts.
        schemes = [e._replace(tile=(outputs, None)) for e in schemes if e.tile[1] is None]
    if is_by_output := len(scales.shape) > 1 and math.prod(scales.shape) > 1:
        if (scales.shape[0], scales.shape[-1]) != (experts, outputs) or len(scales.shape) > 3:
            raise parts.misfit(f"{key}_weight_scale", f"the shape {list(scales.shape)}")
        scales = _as_rows(scales, experts * outputs)
    linear = {f"{key}.weight": _as_rows(codes, experts * outputs), f"{key}.weight_scale": scales}
    if f"{key}_weight_scale_2" in parts.tensors:
        linear[f"{key}.weight_scale_2"] = parts.take(f"{key}_weight_scale_2")
    parts.drop(f"{key}_input_scale")  # activations are not rounded here
    own = Parts(parts.name, linear)
    join_by_scheme(own, lambda _: schemes)
    weight = own.take(f"{key}.weight")
    parts.tensors |= own.tensors
    joining, inputs = weight.extent.file, weight.shape[1]
    assert isinstance(joining, Assembly)

    def build(rows: range, found: list[Bytes], out: Bytes) -> None:
        """Every join reads the codes first, and then the scales."""
        count = len(rows) // outputs
        own_codes = _by_output(found[0], codes, count, outputs)
        own_scales = _by_output(found[1], scales, count, outputs) if is_by_output else found[1]
        joining.build(rows, [own_codes, own_scales, *found[2:]], out)

    stack = assembled(weight.encoding, weight.shape, outputs, joining.sources, build)
    shape, stride = (experts, inputs, outputs), (outputs * inputs, 1, inputs)
    parts.tensors[key] = StoredTensor(stack.extent, stack.encoding, shape, stride)


def _as_rows(tensor: StoredTensor, rows: int) -> StoredTensor:
    """Returns the same bytes with the shape that they will have once they are transposed."""
    shape = rows, math.prod(tensor.shape) // rows
    return StoredTensor.contiguous(tensor.extent, tensor.encoding, shape)


def _by_output(data: Bytes, tensor: StoredTensor, experts: int, outputs: int) -> Bytes:
    stored = data.view(f"u{tensor.encoding.itemsize}").reshape(experts, -1, outputs)
    turned = numpy.empty((experts, outputs, stored.shape[1]), stored.dtype)
    for first in range(0, stored.shape[1], _BAND):
        turned[:, :, first : first + _BAND] = stored[:, first : first + _BAND].swapaxes(1, 2)
    return turned.reshape(-1).view(numpy.uint8)
