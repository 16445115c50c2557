"""Lazy tensors against torch's own views, and programs that are compiled once and run again."""

import random

import pytest
import torch

from shardload import Layout, LayoutError, from_pretrained, from_tensors, load_shard, open_checkpoint, plan_shard
from shardload.core.compile import Copy, compile_copies
from shardload.core.lazy import NotAView, cat, interleave, lazy, stack
from shardload.core.loader import run_copies
from shardload.core.run import Runner
from shardload.sharding.plan import contents_of
from tests.support.checking import assert_same_weights
from tests.support.counting import counted_calls
from tests.support.making import DOWN, write, write_moe


def random_view(rng, leaves, depth):
    """Return a function that builds one random tensor from lazy or from real leaves."""
    if not depth:
        return lambda source, shift: source[(leaves + shift) % len(source)]
    inner, kind, dim, count = (
        random_view(rng, leaves, depth - 1),
        rng.randrange(6),
        rng.randrange(60),
        rng.randint(1, 3),
    )
    start, stop, step = rng.random() * 0.6, 1 - rng.random() * 0.3, rng.choice([1, 1, 2, 3])

    def build(source, shift):
        parts = [inner(source, shift + offset) for offset in range(count if kind < 3 else 1)]
        first, real = parts[0], isinstance(parts[0], torch.Tensor)
        axis, size = dim % len(first.shape), first.shape[dim % len(first.shape)]
        if kind == 0:
            return torch.stack(parts, dim % (len(first.shape) + 1))
        if kind == 1:
            return torch.cat(parts, axis)
        if kind == 2:
            return torch.stack(parts, axis + 1).flatten(axis, axis + 1) if real else interleave(parts, axis)
        if kind == 3:
            return first.transpose(axis, -1)
        if kind == 4 and len(first.shape) > 1:
            return first.unbind()[-1]
        indices = range(int(start * size), max(int(start * size) + 1, int(stop * size)), step)
        return first.index_select(axis, torch.tensor(indices)) if real else first.take(axis, indices)

    return build


def test_random_views_give_what_torch_gives(kernel, tmp_path):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    dtypes = [torch.float32] * 3 + [torch.bfloat16]
    values = {f"w{at}": torch.randn(6, 10, generator=generator).to(dtype) for at, dtype in enumerate(dtypes)}
    weights, compared = open_checkpoint(write(tmp_path, values)).weights, 0
    for _ in range(300):
        build = random_view(rng, rng.randrange(4), rng.randint(1, 4))
        expected = build([tensor.float() for tensor in values.values()], 0)
        try:
            src = build([lazy(weights[name]) for name in values], 0)
        except NotAView:
            continue
        into = torch.zeros(expected.shape[::-1]).permute(*range(expected.ndim)[::-1]) if rng.random() < 0.5 else None
        into = torch.zeros(expected.shape) if into is None else into
        Runner(compile_copies([Copy(into, src)], rng.choice([None, 16, 200]))).run()
        assert torch.equal(into, expected)
        compared += 1
    assert compared > 250


@pytest.mark.parametrize(
    "operation",
    [
        lambda tensor: tensor.view(-1),
        lambda tensor: tensor * 2,
        lambda tensor: tensor[0],
        lambda tensor: tensor**2,
        torch.abs,
        lambda tensor: torch.cat([tensor, torch.ones(128, 96)]),
    ],
)
def test_what_needs_values_says_so(operation, moe):
    with pytest.raises(NotAView):
        operation(lazy(open_checkpoint(moe).weights[DOWN]))


def test_like_weights_in_a_stack_are_one_piece(moe):
    weights = open_checkpoint(moe).weights
    experts = stack([lazy(weights[DOWN.replace("experts.0", f"experts.{expert}")]) for expert in range(4)])
    assert [len(piece.sources) for piece in cat([experts.take(0, range(1, 4)), experts]).pieces] == [3, 4]


def test_rows_that_two_copies_share_are_read_once(moe):
    weight = open_checkpoint(moe).weights[DOWN]
    halves = [Copy(torch.empty(128, 48), half) for half in lazy(weight).chunk(2, 1)]
    assert compile_copies(halves).bytes_read == compile_copies(halves[:1]).bytes_read == weight.stored_bytes - 16


def test_a_shared_chunk_reaches_every_destination(tmp_path):
    """Each copy alone is large enough to be read straight into its tensor."""
    values, copies = torch.randn(512, 512), [torch.zeros(512, 512) for _ in range(2)]
    weight = open_checkpoint(write(tmp_path, {"x": values})).weights["x"]
    run_copies([Copy(copies[0], lazy(weight)), Copy(copies[1].T, lazy(weight))])
    assert torch.equal(copies[0], values)
    assert torch.equal(copies[1], values.T)


@pytest.mark.parametrize("options", [{}, {"stack_experts": True, "packed": True, "regrid": True}], ids=str)
def test_a_program_runs_again_and_plans_nothing(options, moe):
    layout = Layout(etp=3, vocab_multiple=64)
    plan, expected = plan_shard(open_checkpoint(moe), layout, 1, **options), load_shard(moe, layout, rank=1, **options)
    tensors = {name: torch.empty(info.shape, dtype=info.dtype) for name, info in plan.tensors.items()}
    runner = Runner(compile_copies(copy.bound(tensors) for copy in contents_of(plan).copies))
    for _ in range(3):
        for tensor in tensors.values():
            tensor.fill_(7)
        with counted_calls() as calls:
            runner.run()
        assert_same_weights(tensors, expected.tensors)
        assert not calls.keys() & {"compile.py", "templates.py", "schedule.py", "lazy.py", "encoding.py", "plan.py"}
        assert calls.total() < 60 < len(tensors) * 3


def test_a_program_reads_current_values_into_other_tensors():
    values, first, second = torch.ones(8, 8), torch.zeros(8, 4), torch.zeros(8, 4)
    program = compile_copies([Copy(first, lazy(from_tensors({"x": values}, {}).weights["x"]).take(1, range(4)))])
    Runner(program).run()
    values += 1
    Runner(program, destinations=[second]).run()
    assert (first.unique().item(), second.unique().item()) == (1, 2)
    with pytest.raises(LayoutError, match="other shapes, strides"):
        Runner(program, destinations=[torch.zeros(4, 8).T])


def test_a_destination_of_another_shape_is_refused(moe):
    with pytest.raises(LayoutError, match=r"down_proj.* has the shape \(96, 128\)"):
        run_copies([Copy(torch.zeros(96, 128), lazy(open_checkpoint(moe).weights[DOWN]))])


@pytest.fixture(scope="module")
def by_experts(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 32, "hidden_size": 32}
    return {count: write_moe(tmp_path_factory.mktemp("moe"), num_experts=count, **sizes) for count in (16, 32, 64)}


@pytest.mark.parametrize("packed", [False, True])
def test_compiling_and_running_stacks_makes_no_call_for_each_expert(packed, by_experts):
    counts = set()
    for source in [by_experts[16], *by_experts.values()]:
        plan = plan_shard(open_checkpoint(source), Layout(tp=2), 1, stack_experts=True, packed=packed, regrid=packed)
        tensors = {name: torch.empty(info.shape, dtype=info.dtype) for name, info in plan.tensors.items()}
        run_copies([copy.bound(tensors) for copy in contents_of(plan).copies], threads=1)  # this fills the caches
        with counted_calls() as calls:
            run_copies([copy.bound(tensors) for copy in contents_of(plan).copies], threads=1)
        counts.add(calls.total())
    assert len(counts) == 1


def test_setting_up_packed_experts_is_linear_in_their_number(by_experts):
    counts = []
    for source in [by_experts[16], *by_experts.values()]:
        with counted_calls() as calls:
            from_pretrained(source, packed=True, device="cpu")
        counts.append(calls.total())
    _, few, more, most = counts
    assert most - more <= 2.05 * (more - few)
