"""A cold load reads its private bytes past the page cache, and those that its host shares through it."""

import os
import threading
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardload import CheckpointError, Layout, load_into, load_shard, open_checkpoint, save_snapshot
from shardload.core import crew, head_start, reader, staging
from shardload.core.head_start import HeadStart
from shardload.core.sharing import Footprint, JobShape, Sharing
from shardload.storage import reading
from shardload.storage.presence import Presence
from tests.support.caching import cached_share, disk_bytes, evict, skip_without_direct_reads
from tests.support.checking import assert_same_weights, on_cpu, own_threads, take
from tests.support.clusters import needs_simulator, with_gpus
from tests.support.making import write
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(not reading.CAN_READ, reason="needs the C module")
RULES = {"rows*": "colwise", "columns*": "rowwise", "whole*": "replicate"}
TP2 = Layout(tp=2, rules=RULES)


def random_tensors(shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


class Stored:
    def __init__(self, folder, tensors, **config):
        skip_without_direct_reads(folder)
        self.folder = write(folder, tensors, **config)
        self.path, self.tensors = folder / "model.safetensors", tensors
        assert_same_weights(load_file(self.path), tensors)
        self.size, self.checkpoint = self.path.stat().st_size, open_checkpoint(folder)

    def cached(self, word):
        parts = [weight.codes for name, weight in self.checkpoint.weights.items() if word in name]
        return cached_share(self.path, [(part.offset, part.nbytes) for part in parts])

    def check(self, shard, dtype=torch.float32):
        expected = {name: take(self.tensors[name], shard.regions[name]).to(dtype) for name in shard.tensors}
        assert_same_weights(on_cpu(shard.tensors), expected)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    shapes = {"columns.weight": (3002, 1002), "odd": (3,), "rows.weight": (8002, 1001), "whole.weight": (2001, 1001)}
    return Stored(tmp_path_factory.mktemp("cold"), random_tensors(shapes))


@pytest.fixture
def cold(written):
    evict(written.path)
    return written


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["in place", "staged"])
@pytest.mark.parametrize("staging_bytes", [None, 5 << 20, 1 << 20])
def test_a_lone_rank_reads_each_byte_once_and_caches_none(dtype, staging_bytes, cold):
    before = disk_bytes()
    with (
        mock.patch.object(staging, "huge_buffer", wraps=staging.huge_buffer) as staged,
        mock.patch.object(crew, "huge_buffer", wraps=crew.huge_buffer) as bounced,
    ):
        shard = load_shard(cold.checkpoint, Layout(), dtype=dtype, staging_bytes=staging_bytes)
    assert cached_share(cold.path) == 0
    assert cold.size * 0.99 < disk_bytes() - before < cold.size * 1.1
    assert sum(call.args[0] for call in staged.call_args_list + bounced.call_args_list) <= (staging_bytes or 56 << 20)
    cold.check(shard, dtype)


def test_a_budget_with_no_room_for_direct_reads_is_kept(cold):
    cold.check(load_shard(cold.checkpoint, Layout(), dtype=torch.bfloat16, staging_bytes=1 << 17), torch.bfloat16)
    assert cached_share(cold.path) > 0.99


def test_only_what_is_missing_from_the_cache_comes_from_the_disk(cold):
    cold.path.read_bytes()
    evict(cold.path, 24 << 20)
    before = disk_bytes()
    shard = load_shard(cold.checkpoint, Layout())
    assert disk_bytes() - before < cold.size - (18 << 20)
    assert cached_share(cold.path, [(36 << 20, cold.size)]) == 0
    cold.check(shard)


def test_a_warm_load_looks_at_a_few_samples_and_no_more(cold):
    cold.path.read_bytes()
    with (
        mock.patch.object(reading._native, "is_cold", wraps=reading._native.is_cold) as looks,
        mock.patch.object(reading._native, "read", wraps=reading._native.read) as reads,
    ):
        load_shard(cold.checkpoint, Layout())
    assert looks.call_count <= 8
    assert reads.call_count <= 8
    assert not any(call.args[5:] for call in reads.call_args_list)


def test_small_reads_stay_in_the_cache_for_the_next(cold):
    cold.checkpoint.read("whole.weight")
    assert cold.cached("whole") == 1


def test_a_large_read_is_deep_and_stays_in_the_cache(tmp_path):
    stored = Stored(tmp_path, random_tensors({"x": (9000, 1000)}))
    evict(stored.path)
    with mock.patch.object(staging, "huge_buffer", wraps=staging.huge_buffer) as buffers:
        values = stored.checkpoint.read("x", dtype=torch.bfloat16)
    assert buffers.call_count == crew.COLD_READS_AT_ONCE
    assert stored.cached("x") == 1
    assert torch.equal(values, stored.tensors["x"].bfloat16())


def into_own_tensors(checkpoint, tensors):
    own = {name: torch.empty(tensor.numel() + 1)[1:].view_as(tensor) for name, tensor in tensors.items()}
    load_into(own, checkpoint)
    return own


def by_lazy_copies(checkpoint, tensors):
    own = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    with checkpoint.lazy_tensors() as pairs:
        for name, tensor in pairs:
            own[name].copy_(tensor)
    return own


@pytest.mark.parametrize("load", [into_own_tensors, by_lazy_copies, lambda checkpoint, _: dict(checkpoint.stream())])
def test_other_ways_in_read_directly(load, cold):
    loaded = load(cold.checkpoint, cold.tensors)
    assert cold.cached("rows") < 0.3
    assert_same_weights(loaded, cold.tensors)


def test_a_rank_reads_its_snapshot_directly(cold, tmp_path):
    save_snapshot([load_shard(cold.checkpoint, TP2, rank=rank) for rank in range(2)], tmp_path / "snapshot")
    _, path = sorted((tmp_path / "snapshot").glob("*.safetensors"))
    evict(path)
    shard = load_shard(tmp_path / "snapshot", TP2, rank=1)
    assert cached_share(path) < 0.2
    cold.check(shard)


def test_row_cuts_are_private_and_the_rest_is_shared(cold):
    shard = load_shard(cold.checkpoint, TP2, rank=1)
    assert cold.cached("columns") == cold.cached("whole") == 1
    assert cold.cached("rows") < 0.3  # the system reads ahead of the shared bytes
    cold.check(shard)


@pytest.mark.parametrize("variable", ["LOCAL_WORLD_SIZE", "WORLD_SIZE"])
@pytest.mark.parametrize(("layout", "share"), [(Layout(), 0.99), (TP2, 0.49)], ids=str)
def test_replicas_on_the_host_share_everything(layout, share, variable, cold, monkeypatch):
    monkeypatch.setenv(variable, "4")
    shard = load_shard(cold.checkpoint, layout, rank=0)
    assert cold.cached("rows") > share
    cold.check(shard)


def test_a_stranger_that_loads_the_same_folder_is_noticed(cold):
    with closing(Presence(str(cold.folder))):
        shard = load_shard(cold.checkpoint, Layout())
    assert cached_share(cold.path) > 0.99
    cold.check(shard)


@pytest.mark.parametrize(
    ("layout", "ranks_on_host", "shared"),
    [(Layout(ep=2), 2, ()), (Layout(ep=2), 4, ("gate", "down")), (Layout(tp=4, ep=2), 2, ("down",))],
    ids=["own experts", "replicas", "a host for each set"],
)
def test_experts_are_private_unless_the_host_repeats_their_rows(layout, ranks_on_host, shared, tmp_path, monkeypatch):
    names = [f"experts.{number}.{kind}_proj" for number in range(4) for kind in ("gate", "up", "down")]
    shapes = {f"model.layers.0.mlp.{name}.weight": (1024, 1024) for name in names}
    stored = Stored(tmp_path, random_tensors(shapes))
    evict(stored.path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_on_host))
    shard = load_shard(stored.checkpoint, layout, rank=layout.world_size - 1)
    for kind in ("gate", "down"):
        assert stored.cached(f"3.{kind}") == 1 if kind in shared else stored.cached(f"3.{kind}") < 0.5
    stored.check(shard)


def load_and_count(rank, folder, layout, in_group, exchange):
    checkpoint = open_checkpoint(folder)
    options = {"group": dist.group.WORLD if in_group else None, "exchange": exchange}
    load_shard(checkpoint, layout, **options)  # so that nothing is left to import
    dist.barrier()
    evict(folder / "model.safetensors")
    dist.barrier()
    before = disk_bytes()
    shard = load_shard(checkpoint, layout, **options)
    read = disk_bytes() - before
    dist.barrier()
    cached = cached_share(folder / "model.safetensors")
    whole = load_file(folder / "model.safetensors")
    assert_same_weights(shard.tensors, {name: take(whole[name], shard.regions[name]) for name in whole})
    return read, cached


def load_in_every_way(rank, folder):
    ways = [(TP2, False, "auto"), (TP2, True, "auto"), (Layout(), False, "auto"), (TP2, True, "always")]
    return [load_and_count(rank, folder, *way) for way in ways]


def test_two_ranks_of_a_host_read_each_byte_from_the_disk_once(cold):
    first, second = np.array(on_ranks(2, load_in_every_way, cold.folder))
    reads, (alone, in_group, replicas, exchanged) = (first + second)[:, 0] / cold.size, first[:, 1]
    assert all(0.99 < share < 1.25 for share in reads), reads  # the system reads ahead of the shared bytes
    assert 0.3 < alone < 0.6
    assert 0.3 < in_group < 0.6
    assert replicas > 0.99
    assert exchanged < 0.1


def load_onto_a_gpu(rank, folder):
    checkpoint, results = open_checkpoint(folder), []
    for layout in (Layout(), TP2):
        evict(folder / "model.safetensors")
        shard = load_shard(checkpoint, layout, rank=0, device="cuda")
        results.append(cached_share(folder / "model.safetensors"))
        assert_same_weights(on_cpu(shard.tensors), load_shard(checkpoint, layout, rank=0).tensors)
    return results


@needs_simulator
def test_a_gpu_gets_its_bytes_by_direct_reads(cold):
    ((whole, cut),) = with_gpus(1, backend=None).run(load_onto_a_gpu, cold.folder)
    assert whole == 0
    assert 0.3 < cut < 0.6


@pytest.mark.parametrize("fault", ["shrinks", "is rewritten", "Ctrl-C"])
def test_a_fault_ends_a_cold_load_and_leaves_nothing_behind(fault, tmp_path, monkeypatch):
    stored, read = Stored(tmp_path, random_tensors({"x": (4000, 1000)})), reader.LocalReader.read
    evict(stored.path)

    def read_with_a_fault(*arguments, **options):
        if fault == "Ctrl-C":
            raise KeyboardInterrupt
        if fault == "shrinks":
            os.truncate(stored.path, 5000)
        else:
            os.utime(stored.path, (1, 1))
        read(*arguments, **options)

    monkeypatch.setattr(reader.LocalReader, "read", read_with_a_fault)
    descriptors = os.listdir("/proc/self/fd")
    with pytest.raises(KeyboardInterrupt if fault == "Ctrl-C" else CheckpointError, match=r"^$|has changed"):
        load_shard(stored.checkpoint, Layout(), dtype=torch.bfloat16)
    assert not own_threads()
    assert os.listdir("/proc/self/fd") == descriptors


def run_head_start(stored, ranks=1):
    with HeadStart(stored.checkpoint.files.values(), ranks):
        threads = [thread for thread in threading.enumerate() if thread.name == "shardload-head-start"]
        for thread in threads:
            thread.join()


def test_a_head_start_fetches_only_what_the_host_will_need(cold, monkeypatch):
    monkeypatch.setattr(head_start, "_PIECE_BYTES", 1 << 20)
    run_head_start(cold, ranks=2)
    assert cached_share(cold.path) == 0
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    run_head_start(cold, ranks=2)
    assert cached_share(cold.path, [(0, cold.size // 2 - (2 << 20))]) == 0
    assert cached_share(cold.path, [(cold.size // 2, 2 << 20)]) == 1


def test_a_load_reads_while_it_is_planned_unless_it_is_warm(cold, monkeypatch):
    monkeypatch.setattr(head_start, "_PIECE_BYTES", 1 << 20)
    with mock.patch.object(os, "sendfile", wraps=os.sendfile) as fetches:
        monkeypatch.setattr(HeadStart, "stop", lambda self: [thread.join() for thread in self._threads])
        shard = load_shard(cold.checkpoint, Layout())
        assert 0.2 < cached_share(cold.path) < 0.7
        cold.check(shard)
        cold.path.read_bytes()
        fetches.reset_mock()
        load_shard(cold.checkpoint, Layout())
        assert not fetches.called
    assert not own_threads()


@pytest.mark.parametrize(
    ("job", "group", "on_host", "stated", "expected"),
    [
        (JobShape(), 1, 1, None, 1),
        (JobShape(8), 1, 1, None, 8),
        (JobShape(64, ep=64), 64, 8, None, 8),
        (JobShape(64, ep=64), 1, 1, 8, 8),
        (JobShape(2, replicas=4), 2, 2, None, 8),
        (JobShape(2, pp=4), 8, 8, None, 2),
        (JobShape(pp=4), 1, 1, 4, 1),
        (JobShape(pp=4), 1, 1, 8, 2),
    ],
)
def test_the_ranks_that_read_the_same_layers_are_counted(job, group, on_host, stated, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(stated or ""))
    assert Sharing.on_host(job, group, on_host) == Sharing(expected, job, is_alone=job == JobShape())


def test_reads_are_split_at_any_shared_range():
    random = np.random.default_rng(0)
    footprint = Footprint(*[None] * 5, file_starts=np.array([0, 101]))
    for _ in range(200):
        ranges = np.sort(random.choice(202, 2 * random.integers(6), replace=False)).reshape(-1, 2)
        files, offsets, lengths = random.integers([2, 60, 40], size=(5, 3)).T
        reads = np.stack([files, offsets, lengths, files, 1000 * np.arange(5)], 1)
        found = {}
        for (file, offset, length, _, target), row, is_shared in zip(*footprint.split(reads, ranges), strict=True):
            found |= {target + at: (101 * file + offset + at, row, is_shared) for at in range(length)}
        expected = {}
        for row, (file, offset, length, _, target) in enumerate(reads):
            for at, address in enumerate(range(101 * file + offset, 101 * file + offset + length)):
                expected[target + at] = (address, row, any(start <= address < stop for start, stop in ranges))
        assert found == expected
