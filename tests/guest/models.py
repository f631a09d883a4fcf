"""A model that is bigger than its RAM budget, run and trained with the tier and without."""

import contextlib

import torch
from guest.discovery import refusal
from guest.hardware import CXL_NODE, PLAIN_NODE
from guest.report import megabytes
from guest.usage import Growth

import offload
from offload.machine.arena import SLAB_BYTES

RAM_BYTES, CXL_BYTES = 62_000_000, 44_000_000
TRAINING_RAM_BYTES, TRAINING_CXL_BYTES = 150_000_000, 24_000_000
SHORT, LONG, NEW_TOKENS = 4, 96, 3
UNKNOWN_NODE = 9


def check_models(report, folder, parts):
    with report.section("Bad input"):
        message = refusal(folder, cxl_nodes=[UNKNOWN_NODE])
        holds = f"node {UNKNOWN_NODE}" in message and f"{CXL_NODE} (CXL" in message
        report.check(holds, "an unknown node is refused, with those that exist", message)
    if "inference" in parts:
        with report.section("Inference without the tier"):
            expected = _answers_without_tier(folder)
        with report.section("Inference on the CXL card, which is found unnamed"):
            _check_inference(report, folder, expected, CXL_NODE)
        with report.section("Inference on a plain node that is named"):
            _check_inference(report, folder, expected, PLAIN_NODE, cxl_nodes=[PLAIN_NODE])
    if "training" in parts:
        with report.section("Training on the CXL card"):
            _check_training(report, folder.with_name("trained"))


def _answers_without_tier(folder):
    """It also makes the late imports, which would otherwise count as the model's memory."""
    with _loaded(folder, ram=RAM_BYTES, cxl=0) as model:
        return [_generate(model, length) for length in (SHORT, LONG)]


def _check_inference(report, folder, expected, node, **options):
    with Growth(node) as growth, _loaded(folder, ram=RAM_BYTES, cxl=CXL_BYTES, **options) as model:
        weights, held = offload.stats(model).weight_bytes, []
        report.check(weights > RAM_BYTES, "the weights exceed the RAM budget", megabytes(weights))
        for length, (tokens, logits) in zip((SHORT, LONG), expected, strict=True):
            found_tokens, found_logits = _generate(model, length)
            report.check(
                found_tokens == tokens and torch.equal(found_logits, logits),
                f"the same answer to {length} tokens",
                f"logits differ by {(found_logits - logits).abs().max():g}",
            )
            held.append(_check_placed(report, model, growth))
        report.check(
            growth.peak_tier >= held[0] + SLAB_BYTES,
            "the longer prompt moved weights to the tier",
            f"from {megabytes(held[0])} to {megabytes(growth.peak_tier)}",
        )
    _check_budgets(report, growth, RAM_BYTES, CXL_BYTES)


def _check_training(report, folder):
    with _loaded(folder, ram=TRAINING_RAM_BYTES, cxl=0, train=True) as model:
        expected = _train(model)
    budgets = {"ram": TRAINING_RAM_BYTES, "cxl": TRAINING_CXL_BYTES}
    with Growth(CXL_NODE) as growth, _loaded(folder, train=True, **budgets) as model:
        losses = _train(model)
        _check_placed(report, model, growth)
    holds = losses == expected and losses[-1] < losses[0]
    report.check(holds, "the same losses, falling", f"{losses} against {expected}")
    _check_budgets(report, growth, *budgets.values())


def _check_placed(report, model, growth):
    (ram, tier), claimed = growth.now(), offload.stats(model).cxl_bytes
    report.check(
        claimed and abs(tier - claimed) <= SLAB_BYTES,
        "numa_maps agrees with cxl_bytes",
        f"{megabytes(tier)} against {megabytes(claimed)}, beside {megabytes(ram)} of RAM",
    )
    return tier


def _check_budgets(report, growth, ram, cxl):
    for name, peak, budget in (("RAM", growth.peak_ram, ram), ("CXL", growth.peak_tier, cxl)):
        measured = f"at most {megabytes(peak)} of {megabytes(budget)}"
        report.check(peak <= budget, f"the {name} budget holds", measured)
    _, left = growth.now()
    report.check(left < SLAB_BYTES, "closing frees the tier", f"{megabytes(left)} left")


@contextlib.contextmanager
def _loaded(folder, **options):
    model = offload.load(folder, dtype=torch.float32, **options)
    try:
        yield model
    finally:
        offload.close(model)


def _prompt(length):
    return torch.randint(3, 1000, (1, length), generator=torch.Generator().manual_seed(length))


def _generate(model, length):
    output = model.generate(
        _prompt(length),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences.tolist(), torch.cat(output.logits)


def _train(model):
    """The loss before each of two steps, and after the last."""
    optimizer, ids, losses = offload.AdamW(model.parameters(), lr=1e-4), _prompt(SHORT), []
    for _ in range(2):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        return [*losses, model(input_ids=ids, labels=ids).loss.item()]
