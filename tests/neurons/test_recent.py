import ctypes
import random
import re

import numpy
import pytest

from offload.base.sizes import MIB
from offload.memory.resident_sets import Demand
from offload.neurons.gathering import balanced
from offload.neurons.recent import ColdLayer, RecentNeurons
from offload.storage.files import Extent, LocalFile
from offload.storage.reader import Reader


@pytest.mark.parametrize("seed", range(12))
def test_every_neuron_arrives_once_and_whole(tmp_path, seed):
    rng = random.Random(seed)
    size, width, start = rng.choice([384, 4096, 5000, 12288]), 150, rng.choice([0, 4096, 100])
    (path := tmp_path / "bundles").write_bytes(data := rng.randbytes(start + 3 * width * size))
    file = LocalFile(path)
    layers = [
        ColdLayer(Extent(file, start + n * width * size, width * size), width) for n in range(3)
    ]
    recent = RecentNeurons(layers, reader := Reader())

    def some():
        return rng.sample(range(width), rng.choice([0, 1, 10, 100, width]))

    for step in range(60):
        if step % 20 == 0:
            allowance = rng.choice([0, 24, 100]) * MIB
            recent.resize(allowance - recent.dense_share(allowance, Demand(2**40, 2**40, 0)))
        if rng.random() < 0.5:
            recent.prefetch(rng.choice(layers), numpy.array(some(), numpy.int64))
        layer, wanted, found = rng.choice(layers), sorted(some()), []

        def consume(neurons, addresses, layer=layer, found=found):
            for neuron, address in zip(neurons.tolist(), addresses.tolist(), strict=True):
                assert (
                    ctypes.string_at(address, size)
                    == data[layer.extent.offset + neuron * size :][:size]
                )
                found.append(neuron)

        recent.deliver(layer, numpy.array(wanted, numpy.int64), consume, list)
        assert sorted(found) == wanted
    recent.close()
    reader.close()


@pytest.mark.parametrize("seed", range(20))
def test_the_shortest_gaps_are_filled_while_requests_take_longer_than_bytes(seed):
    rng = random.Random(seed)
    request, width = rng.uniform(1, 6), rng.randint(1, 40)
    texts = ["".join(rng.choices(kinds, k=width)) for kinds in ("x...", "x.", "xxxx.", ".")]
    found = balanced(numpy.array([[each == "x" for each in text] for text in texts]), request)
    for row, text in zip(found, texts, strict=True):
        for gap in range(1, int(request) + 1):
            if len(re.findall("x+", text)) * request > text.count("x"):
                text = re.sub(rf"(?<=x)\.{{{gap}}}(?=x)", "x" * gap, text)
        assert row.tolist() == [each == "x" for each in text]


def test_rows_that_straddle_sectors_are_read_in_smaller_batches(tmp_path):
    """Otherwise reads in flight would overwrite neurons that are still to be used."""
    (path := tmp_path / "bundles").write_bytes(bytes(100 + 150 * 4096))
    counts = []
    for start in (0, 100):
        layer = ColdLayer(Extent(LocalFile(path), start, 150 * 4096), 150)
        recent = RecentNeurons([layer], Reader())
        recent.resize(100 * MIB - recent.dense_share(100 * MIB, Demand(2**40, 2**40, 0)))
        counts.append(recent.most_early(layer))
    assert counts[1] == pytest.approx(counts[0] / 2, rel=0.05)
