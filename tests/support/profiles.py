"""Neuron profiles of tiny models, and what skipping by one should give."""

import torch
from safetensors.torch import load_file
from support.tiny import token_ids

from offload.config import Options
from offload.decoding import calibration
from offload.kernels.isa import choose_isa
from offload.kernels.unpacking import unpack
from offload.loading.inspection import inspect_model
from offload.neurons.profile import QUANT_TYPE


def write_profile(folder, path):
    inspection = inspect_model(folder, Options(dtype=torch.float32, gpu=0))
    chunks = token_ids(2, calibration.CHUNK) % 190 + 4
    calibration.calibrate(inspection, calibration.feed_forwards_of(inspection), chunks, path, len)
    return path


def mask_llama(reference, profile, percent):
    """Hooks transformers' model, so that a step drops the neurons that the profile says to."""
    stored = load_file(profile)
    for index, layer in enumerate(reference.model.layers):
        own = {k.partition(".")[2]: v for k, v in stored.items() if k.startswith(f"{index}.")}
        rows = unpack(choose_isa(), own["rows"], QUANT_TYPE, 256)[:, : len(own["mean"])]
        inputs = []

        def drop(_, args, own=own, rows=rows, inputs=inputs):
            x = inputs.pop()
            if x.shape[1] > 1:
                return None
            values = (x - own["mean"]) * own["scale"] @ rows.t() * own["gain"] + own["shift"]
            gate, up = values.chunk(2, -1)
            scores = (torch.nn.functional.silu(gate) * up).abs() * own["reach"]
            return args[0] * (scores >= own["thresholds"][2 * percent])[..., own["order"].argsort()]

        layer.mlp.register_forward_pre_hook(lambda _, args, inputs=inputs: inputs.append(args[0]))
        layer.mlp.down_proj.register_forward_pre_hook(drop)
    return reference
