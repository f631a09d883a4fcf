"""Tells a backward pass that writes a parameter's `.grad` itself whether it may."""

import torch
from torch.autograd.graph import get_gradient_edge


def is_accumulating(parameter: torch.Tensor) -> bool:
    """Whether the backward pass that is running adds to this leaf's `.grad`. `autograd.grad` never
    does, and `backward(inputs=)` does only for those inputs."""
    if not parameter.requires_grad:
        return False
    if torch._C._current_graph_task_id() < 0:
        return True
    node = get_gradient_edge(parameter).node
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to answer for a leaf that `autograd.grad` was asked about.
        return False
