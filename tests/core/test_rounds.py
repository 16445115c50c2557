"""Ranks plan an exchange apart, so their plans must fit together. Here its steps are played out in one process."""

from collections import Counter, defaultdict, deque
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shardload.boxes import as_slices
from shardload.core.needs import who_needs_what, window_keys
from shardload.core.portions import Copies, SharedFile
from shardload.core.rounds import RoundPlanner
from shardload.core.transfers import ROUND_BUFFERS, Transfers
from shardload.ranks.topology import CPU, Seat, Topology
from shardload.storage.fetching import Fetcher
from shardload.storage.files import File
from shardload.storage.memory import ScatteredFile, TensorFile

SHAPE, CHUNK_ROWS, ROUND_BYTES = (4, 96, 120), 32, 12_000
PITCH = SHAPE[-1]


def some_ranks(random, size):
    return tuple(sorted(random.choice(size, random.integers(1, size + 1), replace=False).tolist()))


def whole_file(random, size, tensor):
    """Each rank's view of a file that some ranks have."""
    owners = some_ranks(random, size)
    views = [TensorFile("a", tensor) if rank in owners else File("a", "a", tensor.nbytes) for rank in range(size)]
    return [SharedFile(view, owners, {}) for view in views]


def scattered_file(random, size, tensor):
    """Each rank's view of a tensor that is cut in two along one axis."""
    axis = int(random.integers(3))
    cut, boxes = int(random.integers(1, SHAPE[axis])), []
    for run in (range(cut), range(cut, SHAPE[axis])):
        boxes.append(tuple(run if number == axis else range(length) for number, length in enumerate(SHAPE)))
    regions = [tuple((run,) for run in box) for box in boxes]
    holders = {region: tuple(range(half, size, 2)) for half, region in enumerate(regions)}
    parts = [TensorFile("a", tensor[as_slices(box)].contiguous()) for box in boxes]
    views = [ScatteredFile("a", SHAPE, torch.uint8, regions[rank % 2], parts[rank % 2]) for rank in range(size)]
    return [SharedFile(view, (), holders) for view in views]


def play(plans, staged):
    """Deliver each step's messages in their order, and return the bytes between each pair of ranks."""
    traffic = Counter()
    with Fetcher() as fetcher:
        steps_by_rank = []
        for rank, (rounds, _) in enumerate(plans):
            links = SimpleNamespace(rank=rank, device=CPU, spans_hosts=True)
            transfers = Transfers(rounds, links, ROUND_BYTES * ROUND_BUFFERS, fetcher, None)
            steps_by_rank.append(transfers._steps(staged[rank].__setitem__, lambda _: None))
        for steps in zip_longest(*steps_by_rank):
            sent = defaultdict(deque)
            for rank, step in enumerate(steps):
                for tensor, peer in step.sends:
                    sent[rank, peer].append(tensor.clone())
                    traffic[rank, peer] += len(tensor)
            for rank, step in enumerate(steps):
                for tensor, peer in step.receives:
                    assert len(tensor) == len(sent[peer, rank][0])
                    tensor.copy_(sent[peer, rank].popleft())
                for action in step.write_actions:
                    action()
            assert not any(sent.values())
    return traffic


@pytest.mark.parametrize("seed", range(32))
def test_every_rank_gets_its_windows_and_each_crosses_to_a_host_once(seed):
    random = np.random.default_rng(seed)
    size, read_once = int(random.integers(2, 14)), seed % 2 == 0
    seats = [Seat(f"host{random.integers(3)}") for _ in range(size)]
    tensors = [torch.from_numpy(random.integers(0, 256, SHAPE, np.uint8)) for _ in range(3)]
    makers = whole_file, whole_file, scattered_file if seed % 4 > 1 else whole_file
    views = list(zip(*(make(random, size, tensor) for make, tensor in zip(makers, tensors, strict=True)), strict=True))
    starts = Copies(views[0]).starts.tolist()
    stored = np.concatenate([np.append(tensor.numpy(), 0) for tensor in tensors])

    # A chunk has two fields. The second may lie in another file, and all of a file's chunks share it.
    audiences = [some_ranks(random, size) for _ in range(4)]
    patterns = [[(0, PITCH)], [(0, 40), (40, 80)], [(7, 13), (50, 2), (100, 20)]]
    wanted = [[] for _ in range(size)]
    for number, start in enumerate(starts):
        pitch = PITCH if seed % 8 < 6 else 2 * PITCH  # such rows are none of the tensor's own
        shared = starts[(number + seed // 8) % 3], 1, PITCH, 0, PITCH
        for address in range(start, start + tensors[0].nbytes, CHUNK_ROWS * PITCH):
            for skipped, kept in patterns[random.integers(3)]:
                for rank in audiences[random.integers(4)]:
                    wanted[rank].append([(address, CHUNK_ROWS * PITCH // pitch, pitch, skipped, kept), shared])
    tables = [np.array(windows, np.int64).reshape(-1, 2, 5) for windows in wanted]
    needs = who_needs_what([((rank,), table) for rank, table in enumerate(tables)], 2)
    planners = [RoundPlanner(Copies(views[rank]), Topology(seats, rank), read_once) for rank in range(size)]
    plans = [planner.plan(needs, ROUND_BYTES) for planner in planners]
    staged = [{} for _ in range(size)]
    traffic = play(plans, staged)

    needed_by_host = defaultdict(dict)
    for rank, (rounds, arrivals) in enumerate(plans):
        receiving = [number for number, round_ in enumerate(rounds) if round_.received]
        assert all(rounds[number].received.staged_bytes <= ROUND_BYTES for number in receiving)
        for key, fields in zip(window_keys(tables[rank]), wanted[rank], strict=True):
            if key not in arrivals:
                assert all(views[rank][np.searchsorted(starts, field[0], "right") - 1].file.visible for field in fields)
                continue
            number, *places = arrivals[key]
            for (address, height, pitch, skipped, kept), place in zip(fields, places, strict=True):
                expected = stored[address:][: height * pitch].reshape(height, pitch)[:, skipped : skipped + kept]
                assert (
                    staged[rank][receiving.index(number)][place:][: expected.size].tolist() == expected.ravel().tolist()
                )
            needed_by_host[seats[rank].host][key] = sum(height * kept for _, height, _, _, kept in fields)
    for host, needed in needed_by_host.items():
        entering = [nbytes for (one, other), nbytes in traffic.items() if seats[one].host != host == seats[other].host]
        assert sum(entering) <= sum(needed.values())
