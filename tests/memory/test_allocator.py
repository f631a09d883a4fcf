import random

from offload.memory.allocator import FreeList


def test_agrees_with_a_first_fit_over_a_bitmap():
    rng, slots, bitmap, live = random.Random(0), FreeList(200), bytearray(200), []
    for _ in range(5000):
        if live and rng.random() < 0.45:
            start, length = live.pop(rng.randrange(len(live)))
            slots.free(start, length)
            bitmap[start : start + length] = bytes(length)
            continue
        length = rng.randint(1, 40)
        start = bitmap.find(bytes(length))
        assert slots.allocate(length) == (None if start < 0 else start)
        if start >= 0:
            bitmap[start : start + length] = b"\1" * length
            live.append((start, length))
