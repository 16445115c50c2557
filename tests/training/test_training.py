"""A sharded model trains, saves and samples as one process does."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from shardload import Layout, LayoutError, StorageReader, export_checkpoint, from_tensors, open_checkpoint
from shardload.versions import has_version
from tests.support.models import TOKENS, error_of, tiny_model
from tests.support.ranks import caught, on_ranks, outcomes
from tests.support.tuning import BATCHES, adam, assert_close, by_transformers, gradients, load, own_texts, step, whole

REPEATING = Layout(ep=2, expert_map=[[3, 0, 0], [1, 2, 3]])
ON_TWO = [Layout(tp=2), Layout(ep=2), Layout(tp=2, ep=2), Layout(etp=2, align=12), REPEATING]
ON_FOUR = [Layout(tp=2), Layout(ep=2), Layout(tp=2, ep=2), Layout(tp=2, ep=4), Layout(ep=2, etp=2), Layout(tp=4, ep=2)]


def saved(family, folder, **changes):
    model = tiny_model(family, **changes)
    model.save_pretrained(folder)
    return model


def accumulated(model, rank=0, ranks=1, tp=1):
    for batch in BATCHES[:2]:
        texts = own_texts(batch, rank, ranks, tp)
        (output := model.train()(texts, labels=texts)).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    return output.logits.detach(), gradients(model) | {"norm": norm}


def accumulated_on_rank(rank, folder, layouts):
    return [accumulated(load(folder, layout), rank, dist.get_world_size(), layout.tp) for layout in layouts]


@pytest.mark.parametrize(
    ("family", "ranks"), [("qwen3_moe", 2), ("qwen3_moe", 4), ("gpt_oss", 2), ("llama4_text", 2), ("deepseek_v3", 2)]
)
@pytest.mark.slow
def test_each_rank_gets_its_own_logits_and_all_get_the_mean_gradient(family, ranks, tmp_path):
    logits, expected = accumulated(saved(family, tmp_path))
    layouts = ON_TWO if ranks == 2 else ON_FOUR
    for rank, results in enumerate(on_ranks(ranks, accumulated_on_rank, tmp_path, layouts)):
        for layout, (own, found) in zip(layouts, results, strict=True):
            assert error_of(own, own_texts(logits, rank, ranks, layout.tp)) <= 1e-4, layout
            assert_close(found, expected, layout)


def resumed_on_rank(rank, root):
    """Two steps, a DCP checkpoint, two more in a new model of the next layout, and every way to save that."""
    layouts, found = [*ON_TWO, None], []
    for number, layout in enumerate(layouts):
        model = loaded_or_sharded_by_fsdp(root / "start", layout)
        optimizer = adam(model)
        figures = [
            step(model, optimizer, own_texts(batch, rank, 2, layout.tp if layout else 1)) for batch in BATCHES[:2]
        ]
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=root / f"dcp{number}")
        halfway = whole(model.state_dict())

        layout = layouts[number - 1]
        model = loaded_or_sharded_by_fsdp(root / "start", layout)
        optimizer = adam(model)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=root / f"dcp{number}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        figures += [
            step(model, optimizer, own_texts(batch, rank, 2, layout.tp if layout else 1)) for batch in BATCHES[2:]
        ]
        model.save_pretrained(root / f"saved{number}")
        source = from_tensors(model.state_dict(), model.config, group=dist.group.WORLD)
        export_checkpoint(source, root / f"exported{number}", "bf16", group=dist.group.WORLD)
        found.append((torch.stack(figures), halfway))
    return found


def loaded_or_sharded_by_fsdp(folder, layout):
    model = load(folder, layout).train()
    if not layout:
        for module in (*model.model.layers, model):
            fully_shard(module)
    return model


def test_training_resumes_under_another_layout_and_saves_the_whole_model(tmp_path):
    model = saved("qwen3_moe", tmp_path / "start", tie_word_embeddings=True).train()
    optimizer = adam(model)
    expected = torch.stack([step(model, optimizer, batch) for batch in BATCHES])
    for number, ((first, halfway), (second, _)) in enumerate(zip(*on_ranks(2, resumed_on_rank, tmp_path), strict=True)):
        assert torch.equal(first[:, 1], second[:, 1])
        assert error_of((first + second) / 2, expected) <= 1e-4, number
        assert_close(by_transformers(tmp_path / f"saved{number}").state_dict(), model.state_dict(), number, 1e-3)
        assert_close(load(tmp_path / f"exported{number}").state_dict(), model.state_dict(), number, 1e-2)
        from_dcp = load(open_checkpoint(tmp_path / f"dcp{number}", config=tmp_path / "start"))
        assert_close(from_dcp.state_dict(), halfway, number, 0)


def restorers(model, root, number):
    """Save the model in several ways, and yield a function for each that loads it again."""
    folder, own = root / f"dcp{number}", root / f"{dist.get_rank()}.pt"
    with torch.inference_mode():
        torch.save(model.state_dict(), own)
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    plain = by_transformers(root / "start").state_dict()
    yield lambda: dcp.load(model.state_dict(), checkpoint_id=folder)
    yield lambda: dcp.load(model.state_dict(), storage_reader=StorageReader(from_tensors(plain, model.config)))
    yield lambda: model.load_state_dict(torch.load(own))
    yield lambda: model.load_state_dict(plain, strict=False)
    yield lambda: set_model_state_dict(model, plain, options=StateDictOptions(full_state_dict=True, strict=False))


def saved_on_rank(rank, root, layouts):
    for number, layout in enumerate(layouts):
        model = load(root / "start", layout)
        expected = whole({name: tensor.clone() for name, tensor in model.state_dict().items()})
        for restore in list(restorers(model, root, number))[: 4 if layout.pp > 1 else None]:
            model.to(torch.float64).to(torch.float32)
            for tensor in model.state_dict().values():
                tensor.zero_()
            restore()
            assert_close(whole(model.state_dict()), expected, layout, 0)
        model.save_pretrained(root / f"saved{number}")
    return True


@pytest.mark.parametrize(
    ("family", "ranks", "layouts"),
    [
        ("qwen3_moe", 2, [Layout(pp=2), Layout(tp=2), Layout(ep=2, expert_map=[[], [3, 2, 1, 0]])]),
        ("gpt_oss", 3, [Layout(ep=3), Layout(etp=3)]),
        ("phi3", 2, [Layout(tp=2)]),
    ],
    ids=["stages", "uneven", "fused"],
)
def test_every_way_to_save_and_restore_gives_the_same_model(family, ranks, layouts, tmp_path):
    model = saved(family, tmp_path / "start", **({"intermediate_size": 20} if family == "gpt_oss" else {}))
    on_ranks(ranks, saved_on_rank, tmp_path, layouts)
    for number, layout in enumerate(layouts):
        assert_close(by_transformers(tmp_path / f"saved{number}").state_dict(), model.state_dict(), layout, 0)


def random_on_rank(rank, folder, layouts):
    found = []
    for layout in layouts:
        model = load(folder, layout)
        torch.manual_seed(rank)
        sample = model.generate(TOKENS, do_sample=True, max_new_tokens=8, eos_token_id=list(range(1, 9)))
        untouched = torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(rank))
        torch.manual_seed(rank)
        found.append((sample, model.train()(TOKENS).logits.detach(), untouched))
    model, prompt = load(folder, Layout(ep=2)), TOKENS[rank:, : 5 + rank]
    own = model.generate(prompt, do_sample=False, max_new_tokens=2 + 4 * rank)
    torch.manual_seed(rank)
    return found, own, model.generate(TOKENS, do_sample=True, max_new_tokens=8, eos_token_id=list(range(1, 9)))


def test_ranks_sample_and_drop_alike_only_if_they_share_a_batch(tmp_path):
    model, samples = saved("qwen3_moe", tmp_path, attention_dropout=0.3), []
    for seed in range(2):
        torch.manual_seed(seed)
        samples.append(model.generate(TOKENS, do_sample=True, max_new_tokens=8, eos_token_id=list(range(1, 9))))
    assert not torch.equal(*samples)
    results = on_ranks(2, random_on_rank, tmp_path, [Layout(tp=2), Layout(tp=2, ep=2), Layout(pp=2)])
    for first, second in zip(results[0][0], results[1][0], strict=True):
        assert torch.equal(first[0], samples[0])
        assert torch.equal(second[0], samples[0])
        assert error_of(first[1], second[1]) <= 1e-5 < 1e-2 < error_of(first[1], model(TOKENS).logits.detach())
        assert second[2]
    for rank, (_, own, sample) in enumerate(results):
        assert torch.equal(own, model.generate(TOKENS[rank:, : 5 + rank], do_sample=False, max_new_tokens=2 + 4 * rank))
        assert torch.equal(sample, samples[rank])


def own_batches_on_rank(rank, folder):
    refusals, logits = [], []
    for layout, checks_first in ((Layout(tp=2), True), (Layout(tp=2), False), (Layout(pp=2), True)):
        model = load(folder, layout)
        model._lockstep._checks_first = checks_first  # False is the order on an accelerator
        batches = [TOKENS + rank, TOKENS.roll(rank, 0), *[TOKENS[:, rank:]] * checks_first]
        with torch.no_grad():
            for _ in range(6):
                model(TOKENS)
            refusals += [caught(model, batch) for batch in batches]
            logits.append(model(TOKENS).logits)
    return refusals, logits


def test_every_call_checks_that_ranks_share_their_batch(tmp_path):
    expected = saved("llama", tmp_path)(TOKENS).logits.detach()
    for refusals, logits in on_ranks(2, own_batches_on_rank, tmp_path):
        assert all(isinstance(refusal, LayoutError) and "need the same batch" in str(refusal) for refusal in refusals)
        assert all(error_of(own, expected) <= 1e-5 for own in logits)


def through_stages_on_rank(rank, folder):
    return caught(load(folder, Layout(pp=2))(TOKENS).logits.sum().backward)


def test_a_backward_pass_through_stages_is_an_error(tmp_path):
    saved("llama", tmp_path)
    refusals = outcomes(2, through_stages_on_rank, tmp_path)
    assert all(isinstance(refusal, LayoutError | RuntimeError) for refusal in refusals)
    assert "Gradients do not pass between the stages" in str(refusals[-1])


def head_trained(model, texts):
    """Return the head's gradient, from a loss that reads its weight and from one that calls it."""
    model.requires_grad_(False).lm_head.requires_grad_(True)
    found = {}
    for way in ("weight", "call"):
        with torch.set_grad_enabled(way == "weight"):
            hidden = model.model(texts).last_hidden_state
        weight = model.lm_head.weight
        logits = model.lm_head(hidden) if way == "call" else hidden @ getattr(weight, "full_tensor", weight.clone)().T
        logits.logsumexp(-1).mean().backward()
        found[way] = gradients(model)["lm_head.weight"]
        model.zero_grad()
    return found


def by_adafactor(model, texts):
    from transformers import Adafactor

    optimizer = Adafactor(
        model.parameters(), lr=1e-2, relative_step=False, beta1=0.5, weight_decay=0.1, eps=(1e-8, 1e-3)
    )
    for batch in BATCHES[:2]:
        step(model, optimizer, texts(batch))
    return whole(model.state_dict())


def everyday_on_rank(rank, folder):
    found = []
    for layout in ON_TWO:
        texts = partial(own_texts, rank=rank, ranks=2, tp=layout.tp)
        found.append((head_trained(load(folder, layout), texts(BATCHES[0])), by_adafactor(load(folder, layout), texts)))
    return found


def test_a_head_trains_alone_and_adafactor_steps_as_in_one_process(tmp_path):
    head = head_trained(saved("qwen3_moe", tmp_path), BATCHES[0])
    weights = by_adafactor(by_transformers(tmp_path), lambda batch: batch)
    for found in on_ranks(2, everyday_on_rank, tmp_path):
        for layout, (own_head, own_weights) in zip(ON_TWO, found, strict=True):
            assert_close(own_head, head, layout)
            assert_close(own_weights, weights, layout)


def resized(model, seed, texts):
    """Return the logits, the weights after a step on new tokens, and whether the head is tied."""
    torch.manual_seed(seed)
    model.resize_token_embeddings(70 - has_version("transformers", "5.21"), mean_resizing=False)
    logits = model(TOKENS).logits.detach()
    model.resize_token_embeddings(73, pad_to_multiple_of=8)
    step(model, adam(model), texts + 20)
    return logits, whole(model.state_dict()), model.lm_head.weight is model.model.embed_tokens.weight


def resized_on_rank(rank, root):
    found = {}
    for name, layout in product(("tied", "untied"), ON_TWO[:3]):
        model = load(root / name, layout)
        found[name, layout] = resized(model, rank, own_texts(BATCHES[0], rank, 2, layout.tp))
        assert isinstance(model.lm_head.weight, DTensor) == (layout.tp > 1)
    return found, caught(load(root / "untied", Layout(pp=2)).resize_token_embeddings, 70)


def test_new_tokens_get_the_same_rows_on_all_ranks_and_train(tmp_path):
    expected = {}
    for name in ("tied", "untied"):
        model = saved("qwen3_moe", tmp_path / name, tie_word_embeddings=name == "tied")
        expected[name] = resized(model, 0, BATCHES[0])
    for found, refusal in on_ranks(2, resized_on_rank, tmp_path):
        for (name, layout), (logits, weights, is_tied) in found.items():
            assert error_of(logits, expected[name][0]) <= 1e-5, (name, layout)
            assert_close(weights, expected[name][1], (name, layout))
            assert is_tied == (name == "tied")
        assert isinstance(refusal, LayoutError)
        assert "resize_token_embeddings" in str(refusal)


def in_a_group_on_rank(rank, root):
    group = dist.new_group([1, 2])
    if rank == 0:
        return []
    found = []
    for number, layout in enumerate((Layout(tp=2, ep=2), Layout(ep=2))):
        model = load(root / "start", layout, group=group)
        found.append(accumulated(model, rank - 1, 2, layout.tp)[1])
        model.generate(TOKENS, do_sample=True, max_new_tokens=2)
        model.save_pretrained(root / f"saved{number}")
    assert isinstance(caught(load, root / "start", Layout(pp=2), group=group), LayoutError)
    return found


def test_a_model_spans_its_group_while_the_first_rank_does_nothing(tmp_path):
    model = saved("qwen3_moe", tmp_path / "start")
    expected = accumulated(model)[1]
    _, *results = on_ranks(3, in_a_group_on_rank, tmp_path)
    for own in results:
        for number, found in enumerate(own):
            assert_close(found, expected)
            assert_close(by_transformers(tmp_path / f"saved{number}").state_dict(), model.state_dict(), number, 0)


def optimized(model):
    """Return the weights after a step with each of torch's three ways to run an optimizer."""
    for options in ({"fused": True}, {"foreach": True, "amsgrad": True}, {}):
        step(model, torch.optim.AdamW(model.parameters(), eps=1e-3, **options), TOKENS)
    return whole(getattr(model, "module", model).state_dict())


def optimized_on_rank(rank, folder):
    return [optimized(DistributedDataParallel(load(folder, layout))) for layout in (Layout(tp=2), REPEATING)]


def test_fused_optimizers_and_a_needless_ddp(tmp_path):
    expected = optimized(saved("qwen3_moe", tmp_path))
    for found in on_ranks(2, optimized_on_rank, tmp_path)[1]:
        assert_close(found, expected)


def copied_on_rank(rank, root):
    model = copy.deepcopy(load(root / "start"))
    if rank == 0:
        model.save_pretrained(root / "alone")
    return str(caught(copy.deepcopy, load(root / "start", Layout(tp=2))))


def test_a_whole_model_is_copied_and_saved_by_one_rank_alone_and_a_sharded_one_is_not_copied(tmp_path):
    model = saved("llama", tmp_path / "start")
    assert all("Load it a second time" in refusal for refusal in on_ranks(2, copied_on_rank, tmp_path))
    assert_close(by_transformers(tmp_path / "alone").state_dict(), model.state_dict(), tolerance=0)


def compiled_on_rank(rank, folder):
    model = load(folder, Layout(tp=2))
    model.model.layers[0].self_attn.o_proj.compile(backend="aot_eager")
    return accumulated(model, rank, 2, 2)[1]


@pytest.mark.slow
def test_torch_compile_takes_its_weights(tmp_path):
    expected = accumulated(saved("llama", tmp_path, num_hidden_layers=1))[1]
    assert_close(on_ranks(2, compiled_on_rank, tmp_path)[1], expected)
