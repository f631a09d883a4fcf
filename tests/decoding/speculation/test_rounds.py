"""How rounds are priced, on simulated machines whose true costs the sizer is not told."""

import random

import pytest

from offload.decoding.speculation.drafter import TreeRequest
from offload.decoding.speculation.proposing import Acceptance
from offload.decoding.speculation.tree import Node, Odds
from offload.hybrid.planning.expert_needs import ExpertNeeds, LayerWork
from offload.hybrid.planning.expert_waits import ExpertWaits
from offload.hybrid.planning.rounds import PassRecord, RoundSizer
from offload.hybrid.planning.speculation import PassTimes

MIXTURE = ExpertNeeds((LayerWork(64, 4, 1000, 2, True),) * 3)


def chain_seconds(size):
    return 0.8 + 0.2 * size


def make_sizer(unfused=lambda size: 1 if size == 1 else 1.5 + 0.1 * size, wait=0):
    sizer = RoundSizer(PassTimes(unfused, predict_chain=chain_seconds), ExpertWaits(MIXTURE, wait))
    sizer.begin_round(256, 0, False)
    for _ in range(2):
        sizer.note_pass(PassRecord(1, 1 + wait, wait), 0)
    return sizer


def line(chance, length=8):
    return [chance**depth for depth in range(length)]


def speed(claimed, true, tokens, seed, seconds=chain_seconds, recording=0):
    """Returns an answer's speed against plain steps of one second. The first step also takes
    `recording` seconds, and chains take a multiple of that to set up."""
    rng, times = random.Random(seed), PassTimes(lambda size: size, predict_chain=chain_seconds)
    sizer, done, spent, lengths = RoundSizer(times, ExpertWaits(ExpertNeeds(), 0)), 0, 0, {1}
    while done < tokens:
        sizer.begin_round(8, 0, False)
        count, _ = sizer.choose_shape(line(claimed), [], tokens - done)
        took = seconds(count) * rng.lognormvariate(0, 0.03) + recording * (not done)
        if is_new := count not in lengths:
            took += recording * (2 if len(lengths) == 1 else 0.25)
            lengths.add(count)
        sizer.note_pass(PassRecord(count, took, 0, True, count > 1, is_new), 0)
        gained = next((place for place in range(1, count) if rng.random() >= true), count)
        sizer.note_round(gained, took)
        done, spent = done + gained, spent + took
    return (done + recording) / spent


@pytest.mark.parametrize("seed", range(5))
def test_a_drafter_that_overrates_itself_loses_little(seed):
    assert speed(0.4, 0.02, 300, seed) > 0.97


@pytest.mark.parametrize("seed", range(5))
def test_chains_that_are_dearer_than_predicted_lose_little(seed):
    assert speed(0.5, 0.5, 300, seed, seconds=lambda size: size) > 0.97


@pytest.mark.parametrize("seed", range(5))
def test_a_good_drafter_comes_near_the_best_length(seed):
    best = max(sum(line(0.8, size)) / chain_seconds(size) for size in range(1, 9))
    assert speed(0.8, 0.8, 1000, seed, recording=7) > 0.88 * best


def head_speed(acceptance, tokens, seed):
    """Like `speed`, with a drafter that runs only where it expects a gain. Its step takes a tenth
    of the model's, and it takes two of the model's to get going after a pause."""
    rng, rate, sizer = random.Random(seed), Acceptance(), make_sizer(lambda size: size)
    request, done, spent, is_behind = TreeRequest(Odds(), sizer, 1, True, 0), 0, 0, True
    while done < tokens:
        sizer.begin_round(8, 0, False)
        rate.recover()
        root, count, drafting, is_right = Node(0), 1, 0, rng.random() < acceptance
        if rate.pays([root], [root], 0.1, request):
            drafting, child = 2 if is_behind else 0.1, request.odds.add_child(root, 1, None, 0.8)
            count, _ = sizer.choose_shape([1, child.chance], [], tokens - done)
            rate.note(root, is_right)
            request.odds.learn(root, is_right)
        took, gained, is_behind = chain_seconds(count), min(count, 1 + is_right), not drafting
        sizer.note_pass(PassRecord(count, took, 0, True, count > 1), drafting)
        sizer.note_round(gained, took + drafting)
        done, spent = done + gained, spent + took + drafting
    return done / spent


@pytest.mark.parametrize("seed", range(5))
def test_a_head_is_judged_by_its_tokens_and_not_by_its_start(seed):
    assert head_speed(0.8, 300, seed) > 1.25
    assert head_speed(0, 1000, seed) > 0.97


@pytest.mark.parametrize(("drafting", "pays"), [(0.1, True), (0.7, False)])
def test_a_draft_token_is_priced_at_what_rounds_have_spent_on_one(drafting, pays):
    sizer, root = make_sizer(), Node(0)
    for _ in range(10):
        sizer.note_pass(PassRecord(3, chain_seconds(3), 0, True, True), 2 * drafting)
    request = TreeRequest(Odds(), sizer, 7, True, 0)
    assert Acceptance().pays([root], [root], 0.05, request) == pays


def test_a_short_answer_does_not_set_up_what_it_cannot_pay_for():
    assert speed(0.3, 0.3, 60, 0, recording=7) > 0.97
    assert speed(0.3, 0.3, 3000, 0, recording=7) > 1.04


def test_a_tree_is_chosen_over_a_fused_chain_by_their_times():
    chain, tree = line(0.5), sorted([*line(0.5), *[0.24] * 2, *[0.12] * 6], reverse=True)
    assert make_sizer().choose_shape(chain, tree, 100)[1]
    count, is_line = make_sizer(lambda size: 1 + (size - 1) / 100).choose_shape(chain, tree, 100)
    assert (count, is_line) == (16, False)


def test_tokens_that_must_be_read_again_shorten_a_chain():
    counts = []
    for has_states in (False, True):
        sizer = make_sizer(lambda size: 1 + (size - 1) / 8)
        sizer.note_pass(PassRecord(2, 1, 0, is_chain=True, was_fused=False), 0)
        sizer.begin_round(256, 0, has_states)
        counts.append([sizer.choose_shape(line(e / 20, 64), [], 100)[0] for e in range(20)])
    assert counts[0] != counts[1]
    assert all(free >= dear for free, dear in zip(*counts, strict=True))


def test_experts_that_must_be_read_shorten_a_chain():
    cached, streamed = (make_sizer(wait=e).choose_shape(line(0.7), [], 100)[0] for e in (0, 5))
    assert cached > 2
    assert streamed == 1


@pytest.mark.parametrize("seed", range(3))
def test_waits_follow_the_experts_that_each_token_adds(seed):
    """The cache holds three quarters of the experts, and the tokens choose at random."""
    rng, waits = random.Random(seed), ExpertWaits(MIXTURE, predicted=30)

    def missed(tokens):
        layers = ({e for _ in range(tokens) for e in rng.sample(range(64), 4)} for _ in range(3))
        return sum(each < 16 for used in layers for each in used)

    for _ in range(150):
        waits.observe(tokens := rng.choice([1, 1, 1, 4]), missed(tokens))
    for tokens in (1, 3, 8, 32):
        expected = sum(missed(tokens) for _ in range(100)) / 100
        assert waits.seconds(tokens) == pytest.approx(expected, rel=0.3)


def test_a_large_pass_is_risked_only_after_gains():
    """A long chain is the best bet here, and costs six steps if its first token is wrong."""
    sizer = make_sizer(lambda size: 1 if size == 1 else 5 + size / 32)
    counts = []
    for _ in range(4):
        count, _ = sizer.choose_shape(line(0.99, 32), [], 1000)
        seconds = chain_seconds(count) if count <= 8 else 5 + count / 32
        sizer.note_pass(PassRecord(count, seconds, 0, True, count <= 8), 0)
        sizer.note_round(count, seconds)
        counts.append(count)
    assert 1 < counts[0] <= 8
    assert counts[-1] == 32
