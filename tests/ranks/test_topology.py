"""Each pair of ranks on different GPUs has an NCCL group that NCCL would accept, and a rank has few of them."""

import itertools
import math
import random

import pytest

from shardload.ranks.topology import Seat, Topology
from shardload.sync.relay_tree import relay_tree


@pytest.mark.parametrize("seed", range(30))
def test_both_ends_choose_one_group_in_which_no_gpu_comes_twice(seed):
    rng = random.Random(seed)
    gpus = [f"gpu{number}" for number in range(rng.randint(1, 9))]
    versions = ["2.28", "2.30", ""][: rng.randint(1, 3)]
    seats = [Seat("host", rng.choice(gpus), rng.choice(versions)) for _ in range(rng.randint(2, 20))] + [Seat("host")]
    topologies = [Topology(seats, rank) for rank in range(len(seats))]
    routes = [topology.nccl_routes() for topology in topologies]
    for (rank, own), (peer, other) in itertools.permutations(enumerate(seats), 2):
        assert (peer in routes[rank]) == (own.nccl == other.nccl != "" and own.gpu != other.gpu)
        if peer in routes[rank]:
            key = routes[rank][peer]
            members = topologies[rank].members(key)
            assert key == routes[peer][rank]
            assert {rank, peer} <= set(members)
            assert len({seats[member].gpu for member in members}) == len(members)
            assert all(key in routes[member].values() for member in members)  # or the others would wait for it


@pytest.mark.parametrize(("ranks_on_a_gpu", "groups"), [(1, 1), (2, 1 + math.log2(512))])
def test_a_rank_among_512_gpus_has_few_groups(ranks_on_a_gpu, groups):
    seats = [Seat(f"host{gpu // 8}", f"gpu{gpu}", "2.30") for gpu in range(512)] * ranks_on_a_gpu
    assert len(set(Topology(seats, 77).nccl_routes().values())) == groups


@pytest.mark.parametrize("seed", range(20))
def test_a_relay_tree_is_binary_and_enters_each_host_once(seed):
    rng = random.Random(seed)
    host_of = [rng.randrange(7) for _ in range(rng.randint(1, 40))]
    hosts = [[rank for rank, own in enumerate(host_of) if own == host] for host in set(host_of)]
    tree = relay_tree(hosts, seed)
    assert sorted([tree.root, *tree.parents]) == list(range(len(host_of)))
    assert all(tree.depths[child] == tree.depths[parent] + 1 for child, parent in tree.parents.items())
    assert all(list(tree.parents.values()).count(rank) <= 2 for rank in tree.depths)
    assert sum(host_of[child] != host_of[parent] for child, parent in tree.parents.items()) == len(hosts) - 1
