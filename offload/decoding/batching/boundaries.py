"""Chooses where in a prompt to save the states that cannot be cut back.

A client that rewrites its history changes whole messages, so the states are worth most between
those. Each place ends a pass, and a pass of a streamed model reads its weights again.
"""

from collections.abc import Sequence

from offload.kv_cache.prefix import LEAST_TOKENS, thinned

SPACING = 256  # A boundary this near to an earlier saved state gets none of its own.
_LONGEST_OPENING = 64  # A message that ends this near to the prompt's end is its last.
_USUAL_OPENING = 8  # Without one, a template may write so many last tokens otherwise next time.


def choose_stops(
    ids: Sequence[int], read: int, shared: int, turn_ends: frozenset[int], chunk: int
) -> tuple[int, ...]:
    """Returns the lengths at which to save. The first `read` tokens have been restored, and an
    earlier sequence had the first `shared`. A usual pass takes `chunk` tokens."""
    ends = [place + 1 for place in range(read, len(ids) - 1) if ids[place] in turn_ends]
    last = len(ids) - _USUAL_OPENING
    if ends and ends[-1] >= len(ids) - _LONGEST_OPENING:
        last = ends.pop()
    spaced = [read]
    for place in ends:
        if place - spaced[-1] >= SPACING:
            spaced.append(place)
    # Beyond the first boundary and the latest, they add at most half as many passes again.
    chosen = thinned({*spaced[1:], last}, 3 + (len(ids) - read) // (2 * chunk))
    return tuple(sorted(each for each in {shared, *chosen} if each >= read + LEAST_TOKENS))
