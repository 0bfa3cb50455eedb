"""Who is slow, from made-up samples; and how thousands of ranks fit a screen."""

import random

from hypothesis import given
from hypothesis import strategies as st

from muster.cli.top_table import folded
from muster.control.pace import slow_ranks
from muster.protocol.messages import Sample


def run(groups, work, seed):
    """Each step, a rank works for its time, give or take a tenth, and then calls a collective in each of its groups."""
    chance, clock = random.Random(seed), [0.0] * len(work)
    samples = [Sample(rank, "host", 0) for rank in range(len(work))]
    for step in range(1, 30):
        clock = [now + each * chance.uniform(0.9, 1.1) for now, each in zip(clock, work, strict=True)]
        for name, members in groups.items():
            done = max(clock[rank] for rank in members)
            for rank in members:
                samples[rank].arrivals.setdefault(name, []).append(clock[rank])
                samples[rank].latest[name], clock[rank] = step, done
    return samples


@given(st.integers(2, 64), st.data(), st.integers())
def test_exactly_the_slow_ranks_are_named(size, data, seed):
    slow = data.draw(st.sets(st.integers(0, size - 1), max_size=min(3, size // 2)))
    work = [1.5 if rank in slow else 1 for rank in range(size)]
    assert slow_ranks(run({"all": range(size)}, work, seed)).ranks == sorted(slow)


def test_a_rank_that_is_late_only_for_waiting_in_another_group_is_not_slow():
    groups = {"tensor 0": [0, 1], "tensor 1": [2, 3], "data 0": [0, 2], "data 1": [1, 3]}
    assert slow_ranks(run(groups, [1, 1, 1, 2], seed=0)).ranks == [3]


@given(st.integers(1, 5000), st.sampled_from([1, 8, 5000]), st.integers(1, 60), st.sets(st.integers(0, 99)))
def test_any_job_fits_the_screen_with_each_rank_once(size, per_host, room, slow):
    rows = [{"rank": rank, "host": f"gpu{rank // per_host}"} for rank in range(size)]
    groups = folded(rows, slow, room)
    assert len(groups) <= room and sorted(row["rank"] for group in groups for row in group) == list(range(size))
    assert len(slow) > room // 2 or all([rows[rank]] in groups for rank in slow if rank < size)
