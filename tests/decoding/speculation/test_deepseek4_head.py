"""DeepSeek-V4's MTP head, from safetensors and from llama.cpp's converter."""

import pytest
import torch
from support.deepseek4_head import PREFIX, reference_logits, write_deepseek4
from support.drafts import GREEDY, price_passes
from support.gguf_cases import case_sample
from support.gguf_cases.publishing import edit_config, edit_tensors, renamed
from support.heads import draft_in_float32, head_sample, record_logits, worst_error
from support.tiny import relative_error, token_ids

import offload
from offload.decoding.speculation.head import HeadDrafter

_FP4 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "expert_dtype": "fp4"}
_FP4 |= {"weight_block_size": [128, 128]}


def _typed_as_published(name, tensor):
    if tensor.dtype is torch.uint8:
        tensor = tensor.view(torch.float8_e8m0fnu if name.endswith(".scale") else torch.int8)
    yield name, tensor


@pytest.mark.parametrize(
    "kind", ["gguf", *(pytest.param(each, marks=pytest.mark.slow) for each in ("plain", "fp4"))]
)
def test_the_head_follows_its_formulas_past_its_window(tmp_path, monkeypatch, kind):
    path = tmp_path / "model"
    reference, head = write_deepseek4(path, is_published=kind == "fp4")
    if kind == "fp4":
        edit_config(path, lambda config: config.update(quantization_config=_FP4))
        edit_tensors(path, _typed_as_published)
    elif kind == "gguf":
        path, _ = case_sample(tmp_path, "deepseek_v4"), head_sample(tmp_path, "mtp-deepseek4")
    price_passes(monkeypatch)
    draft_in_float32(monkeypatch)
    found, lines, grow = record_logits(monkeypatch), {}, HeadDrafter.grow

    def grow_and_note(drafter, node, request):
        grow(drafter, node, request)
        lines[len(drafter._text)] = line = []
        while node.children:
            line.append((node := next(iter(node.children.values()))).token)

    def often_agree(text, scores):
        """An untrained head is never right by itself."""
        if (line := lines.get(text.shape[1] - 1) or [])[1:] and text[0, -1] == line[0]:
            scores[0, line[1]] += 100
        elif (line := lines.get(text.shape[1])) and len(lines) % 3:
            scores[0, line[0]] += 100
        return scores

    monkeypatch.setattr(HeadDrafter, "grow", grow_and_note)
    model = offload.load(path, draft="mtp", dtype=torch.float32)
    ids = token_ids(1, max(4, reference.config.sliding_window - 8))
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, logits_processor=[often_agree], **options)
    text, stats = output.sequences, offload.stats(model).speculation
    assert stats.passes < stats.tokens < stats.passes + stats.guesses
    expected = reference(text).logits[0, ids.shape[1] - 1 : -1]
    assert relative_error(torch.cat(output.logits), expected) < 1e-4
    assert worst_error(found, dict(enumerate(reference_logits(reference, head, text), 1))) < 1e-3
    length, line = max(each for each in lines.items() if len(each[1]) > 1)
    assert length > reference.config.sliding_window
    logits = reference_logits(reference, head, text[:, :length], line[:-1])
    assert line == logits[-len(line) :].argmax(-1).tolist()


@pytest.mark.slow
def test_the_head_runs_in_bfloat16(tmp_path, monkeypatch):
    write_deepseek4(tmp_path)
    edit_tensors(tmp_path, lambda k, v: [(k, v.bfloat16() if v.is_floating_point() else v)])
    price_passes(monkeypatch)
    model = offload.load(tmp_path, draft="mtp", dtype=torch.bfloat16)
    model.generate(token_ids(), **GREEDY)
    assert offload.stats(model).speculation.guesses


def test_a_head_of_another_design_is_refused_by_name(tmp_path):
    write_deepseek4(tmp_path)
    renamed({f"{PREFIX}h_proj": f"{PREFIX}main_proj"})(tmp_path)
    with pytest.raises(offload.CheckpointError, match=r"unknown tensor .*main_proj"):
        offload.plan(tmp_path, draft="mtp")
