"""The optimizers with less state, each beside its authors' implementation or a plain one."""

import sys
from functools import partial

import bitsandbytes
import pytest
import torch
from apollo_torch import APOLLOAdamW
from apollo_torch.random_projector import GradientProjector
from galore_torch import GaLoreAdamW
from galore_torch.galore_projector import GaLoreProjector
from support.tiny import write_tiny
from support.training import FLOAT32, assert_same_weights, batch, plain, values_of, with_lora

import offload
from offload.kernels.signs import add_signs
from offload.memory.governor import Governor

RANK, GAP = 4, 3
LOW = {"lr": 3e-3, "eps": 1e-5, "weight_decay": 0.01, "rank": RANK, "update_proj_gap": GAP}
MAKERS = {
    "adamw8bit": partial(offload.AdamW8bit, lr=2e-3),
    "galore": partial(offload.GaLore, **LOW),
    "apollo": partial(offload.APOLLO, **LOW),
    "zo": partial(offload.ZerothOrder, lr=1e-4),
}


def trainable(folder, **options):
    return offload.load(folder, train=True, **FLOAT32 | options)


def run(model, optimizers, steps, clip=None):
    losses = []
    for step in steps:
        if isinstance(optimizers[0], offload.ZerothOrder):
            losses.append(optimizers[0].step(lambda step=step: model(**batch(step % 3)).loss))
            continue
        (loss := model(**batch(step % 3)).loss).backward()
        losses.append(loss.item())
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return torch.tensor(losses)


def authors(optimizer_class, model, **options):
    """Their optimizer for the layers' matrices, and torch's AdamW for the rest."""
    named = dict(model.named_parameters())
    matrices = [named.pop(name) for name in [*named] if name.endswith("proj.weight")]
    common = {key: LOW[key] for key in ("lr", "eps", "weight_decay")}
    group = LOW | {"params": matrices, "proj_type": "std"} | options
    return [
        optimizer_class([group], no_deprecation_warning=True),
        torch.optim.AdamW(named.values(), **common),
    ]


@pytest.mark.parametrize("room", [10**9, 0])
def test_8_bit_updates_are_those_of_bitsandbytes(room, llama, page_room, monkeypatch):
    """With the same gradients: one code that rounds the other way would grow over the steps."""
    page_room(room)
    monkeypatch.setattr("offload.training.optimizers.adamw.PIECE_ELEMENTS", 1024)
    model, reference = trainable(llama), plain(llama)
    ours = offload.AdamW8bit(model, lr=2e-3, weight_decay=0.1)
    theirs = bitsandbytes.optim.AdamW8bit(reference.parameters(), lr=2e-3, weight_decay=0.1)
    model(**batch(0)).loss.backward()
    for step in range(4):
        reference(**batch(step)).loss.backward()
        for own, other in zip(model.parameters(), reference.parameters(), strict=True):
            own.grad = other.grad.clone()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference, 1e-6)
    assert offload.AdamW(model).state_bytes > 2.5 * ours.state_bytes  # some matrices are too small


@pytest.mark.parametrize("room", [10**9, 0])
def test_galore_is_its_authors(room, llama, page_room, monkeypatch):
    """But for the signs of the vectors, which their decomposition leaves to chance."""
    decompose = GaLoreProjector.get_orthogonal_matrix

    def with_steady_signs(projector, gradient, rank, type):
        new, old = decompose(projector, gradient, rank, type), projector.ortho_matrix
        axis = int(type == "right")
        return new if old is None else new * (new * old).sum(axis, keepdim=True).sign()

    monkeypatch.setattr(GaLoreProjector, "get_orthogonal_matrix", with_steady_signs)
    page_room(room)
    model, reference = trainable(llama), plain(llama)
    found = run(model, [offload.GaLore(model, scale=0.5, max_grad_norm=0.5, **LOW)], range(5))
    wanted = run(reference, authors(GaLoreAdamW, reference, scale=0.5), range(5), clip=0.5)
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)
    assert_same_weights(model, reference, 2e-4)


@pytest.mark.parametrize("room", [10**9, 0])
def test_apollo_is_its_authors(room, llama, page_room, monkeypatch):
    """Given the same random projections."""
    page_room(room)
    model, reference = trainable(llama), plain(llama)
    ours = offload.APOLLO(model, scale=2.0, **LOW)
    theirs = authors(APOLLOAdamW, reference, scale=2.0, proj="random", scale_type="channel")
    twins = dict(zip(reference.parameters(), model.parameters(), strict=True))

    def our_draw(projector, gradient, rank, type, seed):
        other, state = next(
            e for e in theirs[0].state.items() if e[1].get("projector") is projector
        )
        drawn = ours.projection(twins[other], int(state["step"]) + 1, min(gradient.shape)).float()
        assert drawn.std().item() == pytest.approx(RANK**-0.5, rel=0.25)
        return drawn.t() if type == "right" else drawn

    monkeypatch.setattr(GradientProjector, "get_orthogonal_matrix", our_draw)
    found, wanted = run(model, [ours], range(5), 0.5), run(reference, theirs, range(5), 0.5)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert_same_weights(model, reference, 5e-5)


@pytest.mark.parametrize("name", ["galore", "apollo"])
def test_each_expert_is_projected_as_a_matrix_of_its_own(name, mixture):
    model = trainable(mixture[0])
    stacks = [each for each in model.parameters() if each.ndim == 3][:2]
    singles = [[torch.nn.Parameter(matrix.clone()) for matrix in each.read()] for each in stacks]
    ours, apart = MAKERS[name](stacks), MAKERS[name]([e for own in singles for e in own])
    if name == "apollo":  # The experts of a stack share its random projection.
        stack_of = {e: stack for stack, own in zip(stacks, singles, strict=True) for e in own}
        apart.projection = lambda single, *rest: ours.projection(stack_of[single], *rest)
    for step in range(GAP + 1):
        model(**batch(step, 4, 24)).loss.backward()
        for stack, own in zip(stacks, singles, strict=True):
            for single, gradient in zip(own, stack.grad.read(), strict=True):
                single.grad = gradient
        ours.step()
        apart.step()
        model.zero_grad()
    for stack, own in zip(stacks, singles, strict=True):
        torch.testing.assert_close(stack.read(), torch.stack(own), atol=2e-4, rtol=0)
    assert ours.state_bytes < offload.AdamW(stacks).state_bytes / 3


def mezo_step(model, optimizer, twins, step, inputs):
    """On whole tensors, in plain torch."""
    eps, lr, decay = (optimizer.param_groups[0][key] for key in ("eps", "lr", "weight_decay"))
    start, losses = {each: each.detach().clone() for each in twins}, []
    signs = {
        each: add_signs(torch.zeros_like(each), optimizer.direction_key(twins[each], step), 0, 0, 1)
        for each in twins
    }
    with torch.no_grad():
        for side in (1, -1):
            for each in twins:
                each.copy_(start[each] + side * eps * signs[each])
            losses.append(sum(model(**one).loss for one in inputs).item())
        slope = (losses[0] - losses[1]) / (2 * eps)
        for each in twins:
            each.copy_(start[each] * (1 - lr * decay) - lr * slope * signs[each])
    return sum(losses) / 2


@pytest.mark.parametrize("kind", ["dense", "moe", "lora", "without greenlet"])
def test_zeroth_order_is_two_plain_passes(kind, llama, mixture, page_room, monkeypatch):
    page_room(100_000)
    if kind == "without greenlet":
        monkeypatch.setitem(sys.modules, "greenlet", None)
    models = trainable(folder := mixture[0] if kind == "moe" else llama), plain(folder)
    model, reference = map(with_lora, models) if kind == "lora" else models
    optimizer = offload.ZerothOrder(model, lr=2e-4, eps=2e-3, weight_decay=1.0)
    pairs = zip(reference.eval().parameters(), model.parameters(), strict=True)
    twins = {other: own for other, own in pairs if own.requires_grad}
    before = values_of(model)
    for step in (1, 2):
        inputs = [batch(step), batch(0, 1, 7)]
        found = optimizer.step(lambda inputs=inputs: sum(model(**one).loss for one in inputs))
        assert found == pytest.approx(
            mezo_step(reference, optimizer, twins, step, inputs), abs=1e-4
        )
    assert_same_weights(model, reference, 2e-6)
    assert max((before[key] - each).abs().max() for key, each in values_of(model).items()) > 2e-5
    assert model.training
    assert not optimizer.state_bytes


def test_zeroth_order_reads_and_writes_each_block_once_in_a_step(tmp_path, page_room, monkeypatch):
    write_tiny(tmp_path, num_hidden_layers=6, intermediate_size=512)
    page_room(0)
    monkeypatch.setattr(Governor, "room_for_pages", 0)
    model = trainable(tmp_path)
    run(model, [optimizer := offload.ZerothOrder(model)], range(3))
    before = offload.stats(model)
    run(model, [optimizer], range(2))
    after, size = offload.stats(model), 2 * 4 * model.num_parameters()
    assert 0.5 < (after.bytes_read - before.bytes_read) / size < 1.25
    assert 0.9 < (after.bytes_written - before.bytes_written) / size < 1.1


def test_zeroth_order_sees_both_sides_under_autocast(llama):
    model = with_lora(offload.load(llama, dtype=torch.float32), init_lora_weights=False)
    slopes = []
    for is_on in (False, True):
        optimizer = offload.ZerothOrder(model, lr=0, eps=1e-2)
        with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            optimizer.measure(lambda: model(**batch(0)).loss)
        optimizer.step()
        slopes.append(optimizer.grad_norm)
    assert slopes[1] == pytest.approx(slopes[0], rel=0.5)


def test_a_failing_closure_leaves_the_weights_as_they_were(llama):
    model, calls = trainable(llama), []
    optimizer, before = offload.ZerothOrder(model), values_of(model)

    def fail(*_):
        calls.append(None)
        if len(calls) == failing:
            raise KeyError

    model.model.layers[1].mlp.register_forward_hook(fail)
    for failing in (1, 2):  # noqa: B007  In either pass.
        calls.clear()
        with pytest.raises(KeyError):
            optimizer.step(lambda: model(**batch(0)).loss)
        torch.testing.assert_close(values_of(model), before, atol=0, rtol=0)
    with pytest.raises(offload.OffloadError, match="needs the loss"):
        optimizer.step()
    with pytest.raises(offload.OffloadError, match="must give the loss"):
        optimizer.step(lambda: model(**batch(0)))


@pytest.mark.parametrize("name", MAKERS)
def test_a_resumed_run_is_the_same_at_another_budget(name, llama, page_room, tmp_path):
    first = trainable(llama, dtype=torch.bfloat16)
    run(first, [optimizer := MAKERS[name](first)], range(2))
    (checkpoints := offload.Checkpoints(tmp_path, first, optimizer)).save(2)
    run(first, [optimizer], range(2, 4))
    checkpoints.wait()
    page_room(0)
    second = trainable(llama, dtype=torch.bfloat16)
    with pytest.raises(offload.CheckpointError, match="not AdamW"):
        offload.Checkpoints(tmp_path, second, offload.AdamW(second)).resume()
    other = MAKERS[name](second)
    assert offload.Checkpoints(tmp_path, second, other).resume()
    run(second, [other], range(2, 4))
    assert_same_weights(first, second, 0)


@pytest.mark.parametrize("name", ["adamw8bit", "galore"])
def test_a_state_dict_survives_torch_save(name, llama, tmp_path):
    first, second = trainable(llama), trainable(llama)
    run(first, [optimizer := MAKERS[name](first)], range(2))
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(first.state_dict())
    saved = torch.load(tmp_path / "state.pt", weights_only=True)
    (other := MAKERS[name](second)).load_state_dict(saved)
    torch.testing.assert_close(run(first, [optimizer], range(2)), run(second, [other], range(2)))
    with pytest.raises(offload.OffloadError, match="another optimizer's"):
        other.load_state_dict(saved | {"state": {0: {"step": 1}}})


@pytest.mark.parametrize(
    ("make", "options", "name"),
    [
        (offload.GaLore, {"rank": 0}, "rank"),
        (offload.APOLLO, {"update_proj_gap": 1.5}, "update_proj_gap"),
        (offload.APOLLO, {"scale": -1}, "scale"),
        (offload.ZerothOrder, {"eps": 0}, "eps"),
        (offload.AdamW8bit, {"lr": "fast"}, "lr"),
    ],
)
def test_a_bad_setting_is_named(make, options, name):
    with pytest.raises(offload.OffloadError, match=f"{name} must"):
        make(torch.nn.Linear(2, 2), **options)


def test_signs_are_even_independent_and_the_same_however_they_are_cut():
    values, key = torch.randn(100_003), 2**64 - 12345
    whole = add_signs(values, key, 0, 0.5, 2.0)
    for dtype in (torch.float32, torch.float64):  # native, and the reference
        for start, stop in ((0, len(values)), (7, 50), (61, 70_001)):
            part = add_signs(values[start:stop].to(dtype), key, start, 0.5, 2.0)
            torch.testing.assert_close(part.float(), whole[start:stop])
    signs, other = (add_signs(values, each, 0, 0, 1) for each in (key, key + 1))
    assert signs.abs().eq(1).all()
    for matmul in (signs, signs * other, *(signs * signs.roll(by) for by in (1, 8, 64, 576))):
        assert abs(matmul.mean()) < 0.012
