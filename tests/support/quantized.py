"""Writes quantized safetensors checkpoints, beside the model that their weights stand for."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from support.tiny import relative_error, token_ids

import offload

E4M3 = torch.float8_e4m3fn
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_E2M1 = torch.tensor([sign * n for sign in (1, -1) for n in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def quantize_folder(source, target, settings, convert, where=lambda key: "proj" in key):
    """`convert` takes a name and a weight, and gives the stored tensors and the decoded weight."""
    stored, decoded = {}, {}
    for key, tensor in load_file(source / "model.safetensors").items():
        is_matrix = tensor.ndim >= 2 and where(key) and "bias" not in key
        parts, decoded[key] = convert(key, tensor.float()) if is_matrix else ({key: tensor}, tensor)
        stored |= {name: part.contiguous().clone() for name, part in parts.items()}
    config = json.loads((source / "config.json").read_text())
    plain = target.with_name(f"{target.name}-decoded")
    for folder, tensors, extra in (
        (target, stored, {"quantization_config": settings}),
        (plain, decoded, {}),
    ):
        folder.mkdir()
        save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | extra))
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    return model.requires_grad_(False)


def fp8(tile, suffix="_scale_inv"):
    def convert(key, weight):
        height, width = tile or weight.shape[-2:]
        grid = -(-weight.shape[-2] // height), -(-weight.shape[-1] // width)
        scales = (0.5 + torch.rand(*weight.shape[:-2], *grid)) * weight.abs().max() / 200
        spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
        spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {
            key: codes,
            key + suffix: scales if tile else scales[0, 0],
        }, codes.float() * spread

    return convert


def fp8_with_divisors(key, weight):
    """As GPTQModel stores it, with one for each row."""
    divisors = 448 / weight.abs().amax(1)
    codes = (weight * divisors[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {key: codes, f"{key}_scale_inv": divisors}, codes.float() / divisors[:, None]


def fp8_with_exponents(key, weight):
    """Each tile of 128 by 128 has a power of two, stored as a byte."""
    exponents = torch.randint(116, 120, [-(-size // 128) for size in weight.shape])
    spread = torch.kron(2.0 ** (exponents - 127), torch.ones(128, 128))
    spread = spread[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {key: codes, f"{key}_scale_inv": exponents.byte()}, codes.float() * spread


def by_name(usual, others):
    """Converts a weight with the first of the `others` whose key is part of its name."""

    def convert(key, weight):
        return next((each for part, each in others.items() if part in key), usual)(key, weight)

    return convert


def mxfp4(key, weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
    scales = torch.randint(119, 123, blocks.shape[:3]).byte()
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, decoded


def four_bit(**options):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def convert(key, weight):
        codes, state = quantize_4bit(weight, **options)
        extra = {f"{key}.{name}": each for name, each in state.as_dict(packed=True).items()}
        # Its AVX-512 kernel takes the wrong scales where blocks cross rows.
        state.shape = (weight.numel(),)
        return {key: codes, **extra}, dequantize_4bit(codes, state).view(weight.shape)

    return convert


def eight_bit(key, weight):
    from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

    codes, scales, _ = int8_vectorwise_quant(weight.half())
    module = key.removesuffix("weight")
    parts = {key: codes, f"{module}SCB": scales, f"{module}weight_format": torch.tensor(0).byte()}
    return parts, int8_vectorwise_dequant(codes, scales)


def _words(codes, bits=4):
    """Packs the last size into int32s as one run of bits, the first code lowest."""
    run = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    run = torch.nn.functional.pad(run, (0, -run.shape[-1] % 32))
    return (run.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def grouped(method, size, reorders=False, version=1, bits=4):
    """By the formats' definition: weight = scale * (code - zero point)."""

    def convert(key, weight):
        outputs, inputs = weight.shape
        owners = torch.arange(inputs) // (inputs if size == -1 else size)
        owners = owners[torch.randperm(inputs)] if reorders else owners
        zeros = torch.randint(1, 2**bits, (int(owners.max()) + 1, outputs))
        scales = (torch.rand(zeros.shape) * 0.32 / 2**bits).half()
        codes = torch.randint(2**bits, (inputs, outputs))
        decoded = (scales[owners].float() * (codes - zeros[owners])).t()
        if method == "gptq":
            parts = {"qweight": _words(codes.t(), bits).t(), "g_idx": owners.int()}
            parts["qzeros"] = _words(zeros - int(version == 1), bits)
        else:
            each = (e.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) for e in (codes, zeros))
            parts = dict(zip(("qweight", "qzeros"), map(_words, each), strict=True))
        module = key.removesuffix("weight")
        return {module + name: part for name, part in (parts | {"scales": scales}).items()}, decoded

    return convert


def _table(weight, tile, make):
    """Returns `make`'s table with an entry for each tile, and the entry of each weight."""
    height, width = (size or whole for size, whole in zip(tile, weight.shape, strict=True))
    table = make((-(-len(weight) // height), -(-weight.shape[1] // width)))
    spread = table.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
    return table, spread[: len(weight), : weight.shape[1]]


def _beside(key, parts):
    return {key.removesuffix("weight") + name: part for name, part in parts.items()}


def integers(bits, tile, is_packed=True, has_zeros=False, reorders=False, dtype=torch.bfloat16):
    """Signed codes, as compressed-tensors stores them. None in `tile` is a whole side."""

    def convert(key, weight):
        half = 2 ** (bits - 1)
        codes = torch.randint(-half, half, weight.shape)
        scales, scale = _table(weight, tile, lambda grid: (torch.rand(grid) / 9 / half).to(dtype))
        zeros, zero = _table(weight, tile, lambda grid: torch.randint(-half, half, grid))
        order = torch.randperm(weight.shape[1]) if reorders else torch.arange(weight.shape[1])
        parts = {"weight_scale": scales}
        if is_packed:
            parts["weight_packed"] = _words(codes + half, bits)
            parts["weight_shape"] = torch.tensor(weight.shape)
        else:
            parts["weight"] = codes.char()
        if has_zeros:
            packs_zeros = is_packed and tile[0] == 1
            packed = _words(zeros.t() + half, bits).t()
            parts["weight_zero_point"] = packed if packs_zeros else zeros.char()
        if reorders:
            parts["weight_g_idx"] = (order // tile[1]).int()
        return _beside(key, parts), scale[:, order] * (codes - has_zeros * zero[:, order])

    return convert


def fp8_by(tile, has_exponents=False, name="weight_scale"):
    def convert(key, weight):
        codes = (100 * torch.randn(weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        if has_exponents:
            scales, spread = _table(weight, tile, lambda grid: torch.randint(114, 118, grid).byte())
            spread = 2 ** (spread - 127)
        else:
            scales, spread = _table(weight, tile, lambda grid: torch.rand(grid) / 1000)
        return _beside(key, {"weight": codes, name: scales}), codes.float() * spread

    return convert


def fp4(name, overall=None):
    """NVFP4 if `overall` names the tensor of the whole weight's scale, and otherwise MXFP4."""

    def convert(key, weight):
        codes = torch.randint(16, weight.shape)
        parts = {name: (codes[:, ::2] | codes[:, 1::2] << 4).byte()}
        if overall:
            scales, spread = _table(
                weight, (1, 16), lambda grid: torch.rand(grid).mul(448).to(E4M3)
            )
            factor = (1 + torch.rand(1)) / 20000
            parts[overall] = factor[0] if overall == "weight_scale_2" else 1 / factor
            spread = spread * factor
        else:
            scales, spread = _table(weight, (1, 32), lambda grid: torch.randint(119, 123, grid))
            scales, spread = scales.byte(), 2 ** (spread - 127)
        return _beside(key, parts | {"weight_scale": scales}), _E2M1[codes] * spread

    return convert


def compare(folder, reference, rtol=3e-7):
    """Checks offload's weights and logits against the reference's, and returns offload's model.
    `rtol` is the rounding of the reference's weights."""
    model, ids = offload.load(folder, dtype=torch.float32), token_ids(2, 20)
    assert not hasattr(model.config, "quantization_config")
    ours = model.state_dict()
    for key, expected in reference.state_dict().items():
        torch.testing.assert_close(
            ours[key] + 0, expected, rtol=rtol, atol=0, msg=f"{key}: {{}}".format
        )
    for tokens in (ids, ids[:1, :1]):
        assert relative_error(model(tokens).logits, reference(tokens).logits) < max(2e-5, 8 * rtol)
    return model


def add_tensors(folder, extra):
    tensors = load_file(path := folder / "model.safetensors")
    path.unlink()
    save_file(tensors | extra, path)


def edit_config(folder, settings):
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": settings}))
