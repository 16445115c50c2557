"""Ranks plan an exchange apart, so their plans must fit together. Here it is played out in one process."""

from itertools import pairwise

import numpy as np
import pytest

from shardload.core.rounds import CHUNK, RoundPlanner, SharedFile
from shardload.formats.encoding import MOST_FIELDS
from shardload.storage.files import File

FILE_BYTES, CHUNK_BYTES, ROUND_BYTES = 16 << 20, 1 << 19, 2 << 20


def some_ranks(random, size):
    return tuple(sorted(random.choice(size, random.integers(1, size + 1), replace=False).tolist()))


@pytest.mark.parametrize("seed", range(24))
def test_every_rank_is_sent_what_it_lacks_by_ranks_that_have_it(seed):
    random = np.random.default_rng(seed)
    size, read_once = int(random.integers(2, 14)), seed % 2 == 0
    copies = [SharedFile(File(name, name, FILE_BYTES), some_ranks(random, size), {}) for name in "abc"]
    planners = [RoundPlanner(copies, size, rank, read_once) for rank in range(size)]
    starts = {copy.file: int(start) for copy, start in zip(copies, planners[0].starts, strict=True)}
    owners = {copy.file: copy.owners for copy in copies}
    places = [(file, start + at) for file, start in starts.items() for at in range(0, FILE_BYTES, CHUNK_BYTES)]
    chunks = np.zeros((len(places), MOST_FIELDS, 2), np.int64)
    chunks[:, 0] = [(address, random.integers(1, CHUNK_BYTES + 1)) for _, address in places]
    audiences = [some_ranks(random, size) for _ in range(4)]
    audience_of = random.integers(0, 4, len(places))
    wanted = [np.flatnonzero([rank in audiences[audience] for audience in audience_of]) for rank in range(size)]
    plans = [
        planner.plan((((rank,), chunks[own]) for rank, own in enumerate(wanted)), ROUND_BYTES) for planner in planners
    ]

    assert len({len(rounds) for rounds, _ in plans}) == 1
    for rank, (rounds, arrivals) in enumerate(plans):
        arrived = []
        for number, current in enumerate(rounds):
            sent = {
                reader: slices
                for reader, (theirs, _) in enumerate(plans)
                for receivers, slices in theirs[number].served
                if rank in receivers
            }
            sizes = {reader: sum(piece.sent for piece in slices) for reader, slices in sent.items()}
            assert sizes == (+current.received.sizes() if current.received else {})
            assert sum(sizes.values()) <= ROUND_BYTES
            assert all(reader in owners[piece.file] for reader, slices in sent.items() for piece in slices)
            ranges = [(starts[piece.file] + piece.offset, piece.length) for slices in sent.values() for piece in slices]
            assert all(at + length <= following for (at, length), (following, _) in pairwise(sorted(ranges)))
            arrived.append(ranges)
        for index in wanted[rank]:
            key, (start, length) = chunks[index].ravel().view(CHUNK).tolist()[0], chunks[index, 0]
            if key in arrivals:
                overlaps = (min(at + n, start + length) - max(at, start) for at, n in arrived[arrivals[key]])
                assert sum(max(0, overlap) for overlap in overlaps) == length
            else:
                assert rank in owners[places[index][0]]
                assert not read_once or audiences[audience_of[index]] == (rank,)
