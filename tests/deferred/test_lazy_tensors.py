"""`lazy_tensors`, against the same code on the tensors that safetensors reads."""

import copy
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from shardload import CheckpointError, RankError, from_tensors, open_checkpoint
from shardload.core import loader
from tests.support.checking import assert_same_weights, own_threads, same_bits, stored_tensors
from tests.support.making import REFERENCES, split_in_two, write
from tests.support.ranks import assert_sums_rightly, caught, on_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "matrix": torch.randn(64, 96, generator=generator),
        "other": torch.randn(64, 96, generator=generator),
        "stack": torch.randn(6, 80, 64, generator=generator).bfloat16(),
        "vector": torch.randn(96, generator=generator) * 1e5,
        "bytes": torch.randint(0, 255, (3 * 4 * 8 * 16,), dtype=torch.uint8, generator=generator),
        "scalar": torch.tensor(0.5),
        "empty": torch.empty(0, 3),
    }
    return write(tmp_path_factory.mktemp("lazy"), tensors)


def both_ways(folder, load):
    """What `load` returns for real tensors and for lazy ones, which must be the same. Returns the iterator."""
    expected = load(load_file(folder / "model.safetensors"))
    with open_checkpoint(folder).lazy_tensors() as tensors:
        found = load(dict(tensors))
    found, expected = ([result] if isinstance(result, torch.Tensor) else result for result in (found, expected))
    for ours, theirs in zip(found, expected, strict=True):
        assert same_bits(ours.contiguous(), theirs.contiguous()) if torch.is_tensor(theirs) else ours == theirs
    assert not own_threads()
    return tensors


def copied(tensor, dtype=None):
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype).copy_(tensor)


@pytest.mark.parametrize("name", list(REFERENCES)[::4])
def test_it_yields_what_stream_yields(name):
    checkpoint = open_checkpoint(REFERENCES[name])
    with checkpoint.lazy_tensors() as tensors:
        found = {name: copied(tensor) for name, tensor in tensors}
    assert list(found) == [name for name, _ in checkpoint.stream()]
    assert_same_weights(found, stored_tensors(REFERENCES[name]))
    with checkpoint.lazy_tensors("*norm*") as tensors:
        assert [name for name, _ in tensors] == [name for name in found if "norm" in name]


BOXES = {
    "narrow": lambda t: t["matrix"].narrow(0, 16, 8),
    "torch.narrow": lambda t: torch.narrow(t["matrix"], -2, 16, 8),
    "slices": lambda t: t["stack"][2:4, 8:16],
    "one expert": lambda t: t["stack"].unsqueeze(0).unbind()[0][5],
    "chunk": lambda t: t["stack"].chunk(2, 1)[1],
    "split": lambda t: t["matrix"].split([8, 56])[0],
    "transposed": lambda t: t["stack"].transpose(-1, -2)[1:2, :, 40:],
    "turned and made contiguous": lambda t: t["matrix"].to("cpu").t().contiguous().narrow(1, 32, 8).chunk(2)[0].T,
    "view": lambda t: t["matrix"].view(4, 16, 96)[1],
    "reshape": lambda t: t["stack"].reshape(6, -1)[1:3],
    "bytes as another type": lambda t: t["bytes"].view(torch.int8).view(3, 4, 8, 16)[1],
    "bytes as words": lambda t: t["bytes"].view(torch.int32)[96:192],
    "iterated": lambda t: list(t["stack"].data.detach())[3],
}


@pytest.mark.parametrize("box", BOXES)
def test_a_copy_reads_only_its_box(box, folder):
    tensors = both_ways(folder, lambda t: copied(BOXES[box](t)))
    rows_of_a_column_cut = 2 if "turned" in box else 1
    held = BOXES[box](load_file(folder / "model.safetensors")).nbytes
    assert (tensors.bytes_read, tensors.bytes_read_whole) == (rows_of_a_column_cut * held + 4, 0)


@pytest.mark.parametrize(("box", "shape"), [("narrow", (64, 96)), ("one expert", (1, 80, 64)), ("chunk", (6, 80, 64))])
def test_the_core_is_told_of_whole_matrices(box, shape, folder, monkeypatch):
    """The share that a rank takes of a matrix tells whether it can read its bytes past the page cache."""
    programs, usual = [], loader.compile_copies
    monkeypatch.setattr(loader, "compile_copies", lambda *args: programs.append(usual(*args)) or programs[-1])
    both_ways(folder, lambda t: copied(BOXES[box](t)))
    assert [source.shape for source in programs[-1].sources] == [shape]


def random_view(tensor, draw):
    dim = draw.randrange(tensor.dim()) if tensor.dim() else None
    if dim is None or not tensor.numel():
        return tensor.unsqueeze(0)
    size = tensor.shape[dim]
    start = draw.randrange(size)
    stop = draw.randint(start + 1, size)
    steps = [
        lambda: tensor.narrow(dim, start, stop - start),
        lambda: tensor[(slice(None),) * dim + (slice(start, stop, draw.randint(1, 3)),)],
        lambda: tensor.select(dim, start),
        lambda: tensor.transpose(0, dim),
        lambda: tensor.chunk(2, dim)[-1],
        lambda: tensor.unflatten(dim, (2, -1)) if size % 2 == 0 else tensor.unsqueeze(dim),
        lambda: tensor.flatten(max(0, dim - 1), dim),
        lambda: tensor.contiguous(),
        lambda: tensor[None].expand(2, *tensor.shape),
    ]
    return draw.choice(steps)()


@pytest.mark.parametrize("seed", range(4))
def test_any_views_into_any_destinations(seed, folder, kernel):
    def load(tensors):
        draw, arena, results = random.Random(seed), torch.zeros(200_000), []
        for _ in range(80):
            tensor = tensors[draw.choice(["matrix", "stack", "vector", "other"])]
            for _ in range(draw.randint(1, 4)):
                tensor = random_view(tensor, draw)
            dtype = draw.choice([tensor.dtype, tensor.dtype, torch.float16, torch.bfloat16, torch.float64])
            turned = torch.empty(tensor.shape[::-1], dtype=dtype).permute(list(range(tensor.dim()))[::-1])
            results.append(turned.copy_(tensor))
            # Writes that overlap land in order, and reads between them see what came before.
            place = arena[draw.randrange(1000) :: draw.randint(1, 2)][: tensor.numel()]
            if len(place) == tensor.numel():
                place.view(tensor.shape)[...] = tensor
            if draw.random() < 0.2:
                results.append(arena[:3000].clone())
        return [*results, arena]

    both_ways(folder, load)


def read_straight_after(t):
    parameter = torch.nn.Parameter(torch.empty(64, 96), requires_grad=False)
    parameter.data.copy_(t["matrix"])
    parameter.data.copy_(-torch.exp(parameter.float()))
    return parameter


def written_twice(t):
    parameter = torch.zeros(3, 96)
    parameter[1] = t["matrix"][0]
    parameter[1] = t["other"][0]
    parameter[2] = t["matrix"][1]
    parameter[2, :5] = 7
    parameter[0].copy_(t["other"][1])
    parameter[0].fill_(1)
    return parameter


def changed_in_place(t):
    before, view = copied(t["matrix"][:2]), t["matrix"][1]
    t["matrix"][:4].mul_(2)
    t["other"][t["other"] < 0] = 0
    t["vector"] += 1
    t["stack"].transpose_(0, 1)
    return [before, copied(view), *(copied(t[name]) for name in ("matrix", "other", "vector", "stack"))]


def a_copy_is_changed_and_not_its_source(t):
    turned = t["matrix"].t().contiguous()
    turned.zero_()
    return [copied(turned), copied(t["matrix"])]


def assigned(t):
    parameter = torch.nn.Parameter(torch.empty(1), requires_grad=False)
    parameter.data = t["matrix"][:3]
    return [parameter, torch.nn.Parameter(t["other"], requires_grad=False) + 0]


USES = {
    "read straight after": read_straight_after,
    "written twice": written_twice,
    "changed in place": changed_in_place,
    "a copy is changed": a_copy_is_changed_and_not_its_source,
    "assigned": assigned,
    "compared": lambda t: [bool(copied(t["matrix"])[0, 0] == t["matrix"][0, 0]), t["scalar"].reshape(()).item()],
    "listed": lambda t: [copied(t["vector"]).tolist(), t["vector"].tolist(), repr(t["vector"][:3] + 0)],
    "through numpy": lambda t: [torch.from_numpy(tensor.numpy().copy()) for tensor in (copied(t["other"]), t["other"])],
    "joined": lambda t: torch.cat(tensors=[copied(t["matrix"]), t["other"]]),
    "picked by an index": lambda t: copied(t["stack"][torch.tensor([4, 1])]),
    "rows permuted": lambda t: copied(t["matrix"].view(4, 8, 2, 96).transpose(1, 2).reshape(64, 96)[:16]),
    "broadcast": lambda t: torch.empty(5, 96).copy_(t["vector"]),
    "cast to infinity": lambda t: copied(t["vector"], torch.float16),
    "cast to integers": lambda t: [copied(t["matrix"], torch.int32), t["stack"].to(torch.float32)[1]],
    "deep copy": lambda t: copy.deepcopy(t["matrix"]),
    "described": lambda t: [(view := t["stack"].mT).stride(), view.shape, view.device, view.is_cpu, len(view)],
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("use", USES)
def test_code_in_the_block_sees_what_it_would_with_real_tensors(use, inference, folder):
    with torch.inference_mode(inference):
        both_ways(folder, USES[use])


def test_an_index_tensor_reads_only_its_rows(folder):
    tensors = both_ways(folder, USES["picked by an index"])
    assert tensors.bytes_read == 2 * 80 * 64 * 2 + 4


def test_what_needs_values_is_counted(folder):
    assert both_ways(folder, lambda t: t["matrix"][:8].exp()).bytes_read_whole == 8 * 96 * 4


def test_torchs_own_errors_are_kept(folder):
    with open_checkpoint(folder).lazy_tensors() as tensors:
        matrix = dict(tensors)["matrix"]
        with pytest.raises(RuntimeError, match="must match"):
            torch.empty(64, 48).copy_(matrix)
        with pytest.raises(RuntimeError, match="exceeds dimension"):
            matrix.narrow(0, 60, 8)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            torch.nn.Parameter(torch.empty(64, 96)).copy_(matrix)


def test_threads_may_copy_and_tensors_outlive_their_block(folder):
    expected, into = load_file(folder / "model.safetensors"), torch.empty(64, 96)
    with open_checkpoint(folder).lazy_tensors() as tensors, ThreadPoolExecutor(4) as pool:
        kept = dict(tensors)
        into.copy_(kept["other"])
        sums = list(pool.map(lambda row: into[row].copy_(kept["matrix"][row]).sum(), range(64)))
    assert torch.equal(into, expected["matrix"])
    assert torch.equal(torch.stack(sums), torch.stack([row.sum() for row in into]))
    assert same_bits(copied(kept["stack"][1:]), expected["stack"][1:])


def test_a_dispatch_mode_sees_each_copy_and_a_meta_destination_reads_nothing(folder):
    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counted.extend([args[0].numel()] if func is torch.ops.aten.copy_.default else [])
            return func(*args, **kwargs or {})

    counted, real = [], torch.empty(96)
    with open_checkpoint(folder).lazy_tensors() as tensors, Counter():
        found = dict(tensors)
        torch.empty(8, 96, device="meta").copy_(found["matrix"][:8])
        real.copy_(found["vector"])
    assert (counted, tensors.bytes_read) == ([8 * 96, 96], 96 * 4 + 4)
    assert torch.equal(real, load_file(folder / "model.safetensors")["vector"])


def test_many_batches_are_read_in_the_background(moe, monkeypatch):
    monkeypatch.setattr("shardload.deferred.queue._FIRST_BATCH_BYTES", 1000)
    with open_checkpoint(moe).lazy_tensors() as tensors:
        found = {name: copied(tensor) for name, tensor in tensors}
    assert_same_weights(found, stored_tensors(moe))


def test_tensors_in_memory_are_a_source(folder):
    expected = load_file(folder / "model.safetensors")
    with from_tensors(expected, {}).lazy_tensors() as tensors:
        found = dict(tensors)
        results = copied(found["stack"][1:, 4:]), found["matrix"].t() * 2
    assert all(map(torch.equal, results, (expected["stack"][1:, 4:], expected["matrix"].t() * 2)))


def test_a_file_that_changes_or_a_block_that_fails_leaves_no_thread(own_moe, monkeypatch):
    monkeypatch.setattr("shardload.deferred.queue._FIRST_BATCH_BYTES", 1000)

    def load(fault):
        with open_checkpoint(own_moe).lazy_tensors() as tensors:
            for number, (_, tensor) in enumerate(tensors):
                copied(tensor)
                if number == 60:
                    fault()

    with pytest.raises(ZeroDivisionError):
        load(lambda: 1 / 0)
    with pytest.raises(CheckpointError, match="has changed"):
        load(lambda: os.truncate(own_moe / "model.safetensors", 5000))
    assert not own_threads()


def load_halves(rank, folders, exchange):
    """Each rank takes its half of the rows. Rank 1 also needs values on the way, so their rounds differ."""
    group, found = dist.group.WORLD, {}
    with open_checkpoint(folders[rank], group=group).lazy_tensors(group=group, exchange=exchange) as tensors:
        for name, tensor in tensors:
            half = tensor if "scale" in name else tensor.chunk(2)[rank]
            found[name] = half.clone() if rank and "norm" in name else copied(half)
    return found, tensors.bytes_read


@pytest.mark.parametrize("apart", [False, True], ids=["one folder", "a file on each node"])
def test_ranks_exchange_their_copies(apart, own_moe, tmp_path):
    expected, folders = stored_tensors(split_in_two(own_moe)), [own_moe] * 2
    if apart:
        folders = [tmp_path / f"node{rank}" for rank in range(2)]
        for node, absent in zip(folders, sorted(own_moe.glob("*.safetensors")), strict=True):
            node.mkdir()
            for path in set(own_moe.iterdir()) - {absent}:
                os.link(path, node / path.name)
    results = on_ranks(2, load_halves, folders, "auto" if apart else "always")
    for rank, (found, _) in enumerate(results):
        assert_same_weights(
            found, {k: tensor if "scale" in k else tensor.chunk(2)[rank] for k, tensor in expected.items()}
        )


def fail_in_the_block(rank, source):
    def load():
        with open_checkpoint(source).lazy_tensors(group=dist.group.WORLD, exchange="always") as tensors:
            return [copied(tensor) / (1 / rank) for _, tensor in tensors]

    outcome = caught(load)
    assert_sums_rightly()
    return type(outcome)


def test_ranks_fail_together(moe):
    assert on_ranks(2, fail_in_the_block, moe) == [ZeroDivisionError, RankError]
