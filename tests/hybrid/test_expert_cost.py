import random
from dataclasses import replace

import pytest

from offload.hybrid.planning.cost import Setting, Timing
from offload.hybrid.planning.expert_cost import Held, add_experts
from offload.hybrid.planning.expert_needs import ExpertNeeds, LayerWork
from offload.machine.rates import FormatSpeed, Rates

NO_DENSE_WORK = Timing(0, 0, 0, 0, 0, 0, 0, 0)
RATES = Rates(ram=40e9, kernel=40e9, flops=1e12, step_seconds=0, drive=4e9, gpu=None)


def predict(layer, slots, rates=RATES, tokens=1):
    needs = ExpertNeeds((layer,), (layer.nbytes,) * layer.experts)
    held = Held.within(needs, 0, slots * layer.nbytes)
    return add_experts(NO_DENSE_WORK, Setting((), rates, tokens), needs, held)


@pytest.mark.parametrize(("experts", "tokens"), [(32, 2), (32, 8), (256, 4)])
def test_a_chain_uses_as_many_experts_as_tokens_with_common_favourites_do(experts, tokens):
    rng, chances = random.Random(0), [(2 * n + 1) * 8 / experts**2 for n in range(experts)]
    draws = [any(rng.random() < e for _ in range(tokens)) for _ in range(400) for e in chances]
    needs = ExpertNeeds((LayerWork(experts, 8, 1, 2, True),), (1,) * experts)
    setting, held = Setting((), RATES, tokens, is_chain=True), Held.within(needs, 0, experts)
    used = add_experts(NO_DENSE_WORK, setting, needs, held)[1].used
    assert used == pytest.approx(sum(draws) / 400, abs=1)


def test_a_few_more_tokens_cost_least_where_one_waits_for_ram():
    def added(kernel, tokens):
        formats = (FormatSpeed("Q4_K", 1, 1),)
        rates = replace(RATES, kernel=kernel, unpacking=100e9, formats=formats)
        one, more = (rates.matmul_seconds(0.5, n, quant_type="Q4_K") for n in (1, tokens))
        return (more - one) * 0.5 / ((tokens - 1) * 2 / rates.flops)

    assert added(50e9, 2) < added(100e9, 2) < added(1e15, 2) == pytest.approx(1, abs=1e-3)
    assert added(50e9, 2) < added(50e9, 8) < added(50e9, 512) == pytest.approx(1)


def test_a_layer_with_no_expert_in_ram_reads_them_all_and_then_computes():
    timing, traffic = predict(LayerWork(64, 8, 10**6, 2, True), slots=0)
    assert traffic.drive == 8e6
    assert timing.seconds == pytest.approx(8e6 / 4e9 + 8e6 / 40e9)


@pytest.mark.parametrize("seed", range(20))
def test_a_layer_takes_between_the_larger_and_the_sum_of_its_compute_and_its_reads(seed):
    rng = random.Random(seed)
    layer = LayerWork(rng.choice([16, 128]), rng.choice([2, 8]), rng.randint(1, 60) << 20, 2, True)
    rates, tokens = replace(RATES, drive=rng.uniform(0.5e9, 14e9)), rng.choice([1, 1, 4, 512])
    slots = rng.randrange(2, layer.experts // 2)
    compute = predict(layer, layer.experts, rates, tokens)[0].seconds
    timing, traffic = predict(layer, slots, rates, tokens)
    reading = traffic.drive / rates.drive
    assert max(compute, reading) <= timing.seconds * (1 + 1e-9)
    assert timing.seconds <= (compute + reading) * (1 + 1e-6)


@pytest.mark.parametrize("drive", [1e9, 14e9])
def test_sharing_the_ram_costs_time_whichever_side_is_the_slower(drive):
    layer, rates = LayerWork(64, 8, 10**6, 2, True), replace(RATES, drive=drive)
    alone, traffic = predict(layer, 48, rates)
    shared = predict(layer, 48, replace(rates, reading=30e9))[0]
    assert 0 < shared.seconds - alone.seconds <= traffic.drive / 30e9
