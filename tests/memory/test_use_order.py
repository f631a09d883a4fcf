from itertools import islice

from offload.memory.use_order import Ordered, UseOrder, assume_order


def test_an_assumed_order_holds_until_another_is_seen():
    a, b, c = uses = [Ordered() for _ in range(3)]
    assume_order(uses)
    assert list(a.onward()) == uses
    order = UseOrder()
    assert [order.note(use) for use in (a, b, a, b)] == [True, True, False, True]
    assert list(islice(a.onward(), 4)) == [a, b, a, b]
    assert list(c.onward()) == [c]


def test_upcoming_needs_go_round_until_they_are_unknown_or_there_are_none():
    a, b, c = uses = [Ordered() for _ in range(3)]
    assume_order([*uses, a])
    assert list(islice(a.upcoming({a: [1], b: [], c: [2, 3]}.get), 5)) == [1, 2, 3, 1, 2]
    assert list(a.upcoming({a: [1], c: [2]}.get)) == [1]
    assert list(a.upcoming(lambda _: [])) == []
