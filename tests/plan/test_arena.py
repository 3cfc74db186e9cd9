from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from fissile.plan.arena import Block, loads, pack

blocks = st.builds(
    lambda lines, first, length: Block(64 * lines, first, first + length),
    st.integers(0, 40),
    st.integers(0, 12),
    st.integers(0, 5),
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(blocks, max_size=14), st.sampled_from([1, 2, 20]))
def test_blocks_that_are_alive_together_never_overlap(found, attempts):
    offsets, size = pack(found, attempts)
    placed = list(zip(found, offsets, strict=True))
    assert all(0 <= at <= size - block.size and at % 64 == 0 for block, at in placed)
    for (a, at_a), (b, at_b) in combinations(placed, 2):
        if a.size and b.size and a.first <= b.last and b.first <= a.last:
            assert at_a + a.size <= at_b or at_b + b.size <= at_a


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=20))
def test_a_chain_wastes_nothing(sizes):
    chain = [Block(64 * size, i, i + 1) for i, size in enumerate(sizes)]
    assert pack(chain)[1] == max(loads(chain))
