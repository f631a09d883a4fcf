"""Keeps what a layer's routing depends on, where that is more than its experts' own input."""

import inspect
import re
from typing import Any, NamedTuple

import torch

from offload.integrations.patching import Forward, surround
from offload.layers.expert_modules import ExpertModule

_HYPER_CONNECTION = re.compile(r"(mlp|ffn)_(hc|hyper_connection)")


class RouterInputs(NamedTuple):
    """Each of these is None in a layer that has no use for it."""

    streams: torch.Tensor | None = None  # the residual streams, before a hyper-connection
    hidden: torch.Tensor | None = None  # the router's input, where the experts get a projection
    input_ids: torch.Tensor | None = None  # for a router that looks its experts up by the token


def hyper_connection_of(found: ExpertModule) -> torch.nn.Module | None:
    """Returns the module that mixes the residual streams into this layer's input, if any does."""
    children = found.layer.named_children() if found.layer else ()
    return next((child for name, child in children if _HYPER_CONNECTION.fullmatch(name)), None)


class InputWatcher:
    """Notes the arguments of a layer's router and hyper-connection, until the experts run."""

    def __init__(self) -> None:
        self._seen = RouterInputs()
        self.names: set[str] = set()  # the fields that it notes

    @property
    def is_watching(self) -> bool:
        return bool(self.names)

    def watch(self, found: ExpertModule, expert_inputs: int) -> None:
        """Most layers need nothing noted, and none of their modules is wrapped."""
        if hyper_connection := hyper_connection_of(found):
            self._watch(hyper_connection, {"streams": 0})
        if (router := found.router) is None:
            return
        names = list(inspect.signature(router.forward).parameters)
        places = {"input_ids": names.index("input_ids")} if "input_ids" in names else {}
        widths = [each.shape[1] for each in router.parameters() if each.ndim == 2]
        is_rotated = getattr(found.block, "input_rotation", None) is not None
        if is_rotated or (widths and expert_inputs not in widths):
            places["hidden"] = 0
        if places:
            self._watch(router, places)

    def take(self) -> RouterInputs:
        """Returns what was noted, and lets go of it."""
        seen, self._seen = self._seen, RouterInputs()
        return seen

    def note(self, inputs: RouterInputs) -> None:
        """Adds those of `inputs` that are not None."""
        pairs = zip(self._seen, inputs, strict=True)
        self._seen = RouterInputs(*(old if new is None else new for old, new in pairs))

    def _watch(self, module: torch.nn.Module, places: dict[str, int]) -> None:
        def observe(args: Any) -> None:
            if args and not args[0].requires_grad:
                seen = {name: args[at] for name, at in places.items() if at < len(args)}
                self._seen = self._seen._replace(**seen)

        def note(_: Any, forward: Forward, args: Any, kwargs: Any) -> Any:
            observe(args)
            return forward(*args, **kwargs)

        vars(note)["observe"] = observe  # A module that runs fused calls this instead.
        surround(module, "forward", note)
        self.names.update(places)
