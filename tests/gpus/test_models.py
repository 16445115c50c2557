"""Models from `from_pretrained` and `load_into` on GPUs, against transformers in one process on the CPU."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardload import Layout, load_into
from shardload.ranks.dtensors import local_tensor
from tests.support.clusters import GLOO_AND_NCCL, needs_simulator, simulator, with_gpus
from tests.support.gpu_models import adapted, assert_only_own_context, load_on_gpu
from tests.support.models import TOKENS, dense_model, error_of
from tests.support.tuning import assert_close, by_transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ON_TWO = [
    (None, False),
    (Layout(tp=2), False),
    (Layout(ep=2), False),
    (Layout(tp=2, ep=2), False),
    (Layout(pp=2), False),
    (Layout(tp=2), True),
    (Layout(ep=2), True),
    (Layout(pp=2), True),
]
ON_FOUR = [(Layout(tp=4), False), (Layout(tp=2, pp=2), False), (Layout(tp=2, ep=4), True)]


def generated(model):
    return model.generate(TOKENS.to(model.device), do_sample=False, max_new_tokens=2).cpu()


def run_and_reload(rank, source, root, cases):
    found = []
    for number, (layout, packed) in enumerate(cases):
        model = load_on_gpu(source, layout, packed=packed)
        assert {parameter.device for parameter in model.parameters()} == {torch.device("cuda", rank)}
        for parameter in model.parameters():
            local_tensor(parameter).data.zero_()
        load_into(model, source, group=dist.group.WORLD)
        with torch.no_grad():
            logits = model(TOKENS.cuda()).logits.cpu()
        found.append((logits, generated(model)))
        if layout and not packed:
            model.save_pretrained(root / str(number))
    assert_only_own_context(rank)
    return found


@pytest.mark.parametrize(
    ("ranks", "backend", "cases"), [(2, "nccl", ON_TWO), (4, GLOO_AND_NCCL, ON_FOUR)], ids=["nccl", "mixed"]
)
def test_a_model_reloads_runs_generates_and_saves(ranks, backend, cases, moe, tmp_path):
    oracle = dense_model(moe, tmp_path / "dense")
    expected, tokens = oracle(TOKENS).logits.detach(), generated(oracle)
    for found in with_gpus(ranks, backend=backend, sets_device=False).run(run_and_reload, moe, tmp_path, cases):
        for case, (logits, own_tokens) in zip(cases, found, strict=True):
            assert error_of(logits, expected) <= 1e-4, case
            assert torch.equal(own_tokens, tokens), case
    for number, (layout, packed) in enumerate(cases):
        if layout and not packed:
            assert_close(by_transformers(tmp_path / str(number)).state_dict(), oracle.state_dict(), layout, 0)


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def move_and_drop(rank, source, cases):
    def run(layout, packed, adapter):
        model = load_on_gpu(source, layout, packed=packed)
        if adapter:
            model = adapted(model, init_lora_weights=False)
        if adapter == "merged":
            model = model.merge_and_unload()
        before = model(TOKENS.cuda()).logits
        if before.requires_grad:
            before.sum().backward()
        before = before.detach().cpu()
        model.to("cpu")
        after_move = allocated()
        assert error_of(model.to("cuda")(TOKENS.cuda()).logits.detach().cpu(), before) <= 1e-5, (
            layout,
            packed,
            adapter,
        )
        del model
        return after_move, allocated()

    baseline = run(Layout(tp=2), False, None)[1]  # cuBLAS and the check of batches each keep a buffer for good
    return [[nbytes - baseline for nbytes in run(*case)] for case in cases]


def test_a_model_that_is_moved_or_dropped_leaves_nothing_on_its_gpu(moe):
    cases = [
        (None, True, "merged"),
        (Layout(ep=2), True, "trained"),
        (Layout(tp=2), True, "trained"),
        (Layout(ep=2), False, None),
        (Layout(tp=2, ep=2), False, "trained"),
    ]
    for left in with_gpus(2).run(move_and_drop, moe, cases):
        assert left == [[0, 0]] * len(cases)


def waits_in_a_step(experts, count):
    """Return the waits of a forward and a backward pass that use `count` experts."""
    tokens = torch.ones(count, 128, device="cuda", requires_grad=True)
    routing = torch.arange(count, device="cuda")[:, None], torch.ones(count, 1, device="cuda")
    before = simulator().counts()
    experts(tokens, *routing).sum().backward()
    return [simulator().counts().get(kind, 0) - before.get(kind, 0) for kind in ("host waits", "device waits")]


def count_waits(rank, source):
    """Triton's launches are stand-ins that do nothing, since its interpreter is slow and they never wait."""
    with mock.patch("shardload.kernels.gpu._KernelLaunch.__call__"):
        experts = load_on_gpu(source, packed=True).model.layers[0].mlp.experts
        waits_in_a_step(experts, 4)  # a matrix's first use waits to learn whether it overflows
        in_place = [waits_in_a_step(experts, count) for count in (1, 4)]
        moved = [waits_in_a_step(experts.cpu().cuda(), count) for count in (1, 4)]  # as FSDP moves them at each step
    return in_place, moved


@needs_simulator
def test_a_packed_step_waits_as_often_for_many_matrices_as_for_few(moe):
    pytest.importorskip("triton")
    assert with_gpus(1, simulated={"triton": True}).run(count_waits, moe) == [([[3, 0]] * 2, [[4, 0]] * 2)]
