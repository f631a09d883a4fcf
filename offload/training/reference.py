"""The reference model of preference training: the checkpoint as it lies on the drive.

Training never writes to the checkpoint, so the reference needs no copy of a weight. It is a second
tree of modules over the same files, under the trained model's budget.
"""

import copy
from typing import Any

from torch import nn

from offload.engine.runtime import runtime_of
from offload.integrations.model_facts import has_added_adapter
from offload.integrations.trainers import drop_wrappers_of_forward
from offload.loading.stored_weights import stored_weights_of
from offload.tensor.offloaded import OffloadedTensor


def reference_of(model: Any) -> Any:
    """Returns a frozen twin of a loaded model, in evaluation mode, with the checkpoint's weights.

    A parameter that the checkpoint lacks, such as a resized table, keeps its present values.
    """
    runtime, stored = runtime_of(model), stored_weights_of(model)
    twins: dict[int, Any] = {}
    held = [*model.buffers()]
    for name, parameter in model.named_parameters():
        original = stored.like(name.replace(".base_layer", ""), parameter)
        if not isinstance(parameter, OffloadedTensor):
            held.append(parameter)
        if original is not None:
            values = original if isinstance(parameter, OffloadedTensor) else original.read()
            twins[id(parameter)] = nn.Parameter(values, requires_grad=False)
    reference = copy.deepcopy(model, twins)
    nbytes, memory = sum(each.nbytes for each in held), runtime.parts.context.memory
    memory.claim(reference, object(), model.device, nbytes, "The reference model")
    # What another trainer has put around the forward would call the trained model.
    drop_wrappers_of_forward(reference)
    runtime.runner.surround_forward(reference)
    if has_added_adapter(reference):
        reference.disable_adapters()
    return reference.requires_grad_(False).eval()
