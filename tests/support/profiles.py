"""Neuron profiles of tiny models, and what skipping by one should give."""

import torch
from safetensors.torch import load_file
from support.tiny import token_ids

from offload.config import Options
from offload.decoding import calibration
from offload.loading.inspection import inspect_model


def write_profile(folder, path):
    inspection = inspect_model(folder, Options(dtype=torch.float32, gpu=0))
    chunks = token_ids(2, calibration.CHUNK) % 190 + 4
    calibration.calibrate(inspection, calibration.feed_forwards_of(inspection), chunks, path, len)
    return path


def mask_llama(reference, profile, percent, skips_outputs=True):
    """Hooks transformers' model, so that a step drops the neurons that docs/neurons.md says."""
    stored = load_file(profile)
    for index, layer in enumerate(reference.model.layers):
        own = {k.partition(".")[2]: v for k, v in stored.items() if k.startswith(f"{index}.")}
        if "bars" in own:  # version 1
            reach = own["reach"][own["order"].argsort()]
            own = {"reach": reach, "thresholds": own["bars"]}
        threshold = own["thresholds"][2 * percent]

        def drop(values, reach, threshold=threshold):
            return values if values.shape[1] > 1 else values * (values.abs() * reach > threshold)

        if "gate_reach" in own:
            layer.mlp.act_fn.register_forward_hook(
                lambda *a, r=own["gate_reach"], f=drop: f(a[2], r)
            )
        if skips_outputs:
            down = layer.mlp.down_proj
            down.register_forward_pre_hook(lambda _, args, r=own["reach"], f=drop: f(args[0], r))
    return reference
