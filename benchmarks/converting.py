"""Converting a folder in Megatron's torch_dist format: python benchmarks/converting.py [FOLDER]

The folders are written here as megatron-core writes them, with a chunk for each layer, expert and tensor-parallel rank.
The comparator loads one with torch's DCP reader, renames its tensors, and saves them with safetensors.
"""

import io
import json
import os
import pickle
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from measuring import MIB, Run, best_runs, measure, table, write_and_sync
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

import shardload

TP, FILES = 2, 4
BILLION = {
    **{"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16"},
    **{"num_hidden_layers": 16, "hidden_size": 1024, "vocab_size": 49152, "tie_word_embeddings": False},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64},
    **{"num_experts": 36, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
}
TRILLION = BILLION | {
    **{"num_hidden_layers": 61, "hidden_size": 7168, "vocab_size": 163840},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128},
    **{"num_experts": 384, "moe_intermediate_size": 2048},
}
WRITTEN_OF_TRILLION = 2 << 30
_QKV, _FC1, _FC2 = "self_attention.linear_qkv.weight", *(f"mlp.experts.experts.linear_fc{n}.weight" for n in (1, 2))
_ADAM = ("exp_avg", "exp_avg_sq", "fp32_param")
_AS_THEY_ARE = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
}
_ENDS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "output_layer.weight": "lm_head.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
}


class Enough(Exception):
    pass


def global_tensors(config: dict) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """Yield each key, its shape, and the shape of its chunks. Experts are not cut by tensor parallelism."""
    layers, hidden, head = config["num_hidden_layers"], config["hidden_size"], config["head_dim"]
    experts, width = config["num_experts"], config["moe_intermediate_size"]
    queries = config["num_attention_heads"] * head
    rows = queries + 2 * config["num_key_value_heads"] * head
    whole = [(hidden,), (head,), (head,), None, (hidden,), (experts, hidden)]
    in_layer = {key: (shape, shape) for key, shape in zip(_AS_THEY_ARE, whole, strict=True)}
    in_layer["self_attention.linear_proj.weight"] = (hidden, queries), (hidden, queries // TP)
    in_layer[_QKV] = (rows, hidden), (rows // TP, hidden)
    in_layer[_FC1] = (experts, 2 * width, hidden), (1, width, hidden)
    in_layer[_FC2] = (experts, hidden, width), (1, hidden, width)
    for key, (shape, chunk) in in_layer.items():
        yield f"decoder.layers.{key}", (layers, *shape), (1, *chunk)
    for key in list(_ENDS)[:2]:
        yield key, (config["vocab_size"], hidden), (config["vocab_size"] // TP, hidden)
    yield "decoder.final_layernorm.weight", (hidden,), (hidden,)


def write_folder(folder: Path, config: dict, shares_bytes: bool = False) -> Path:
    """With `shares_bytes`, all of a key's chunks are one archive, so that any size fits on the disk.

    Such a folder also lists the three tensors that Adam keeps for each weight.
    """
    folder.mkdir()
    records, places = {}, {}
    for key, shape, chunk in global_tensors(config):
        names = [key, *(f"optimizer.state.{state}.{key}" for state in _ADAM if shares_bytes)]
        corners = list(product(*[range(0, size, step) for size, step in zip(shape, chunk, strict=True)]))
        for number, corner in enumerate(corners):
            if not (shares_bytes and number):
                torch.save(torch.empty(chunk, dtype=torch.bfloat16).normal_(0, 0.02), archive := io.BytesIO())
                with (folder / f"__{number % FILES}_0.distcp").open("ab") as file:
                    place = Path(file.name).name, file.tell(), file.write(archive.getbuffer())
            for name in names:
                places[MetadataIndex(name, corner, number)] = _StorageInfo(*place)
        for name in names:
            chunks = [ChunkStorageMetadata(torch.Size(corner), torch.Size(chunk)) for corner in corners]
            records[name] = dcp.TensorStorageMetadata(TensorProperties(torch.bfloat16), torch.Size(shape), chunks)
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(records, storage_data=places)))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    os.sync()
    return folder


def add_save_plans(folder: Path) -> None:
    """megatron-core 0.16 also pickles what each rank planned to write."""
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.all_local_plans = []
    for key, record in metadata.state_dict_metadata.items():
        items = []
        for chunk in record.chunks:
            written = TensorWriteData(chunk, TensorProperties(torch.bfloat16), torch.Size(record.size))
            items.append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=written))
        metadata.all_local_plans.append(SavePlan(items))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def with_torch(source: Path, out: Path, syncs: bool = True) -> None:
    """If it `syncs`, the file is on the disk when it returns, as an export is."""
    config = BILLION
    saved = {key: torch.empty(shape, dtype=torch.bfloat16) for key, shape, _ in global_tensors(config)}
    dcp.load(saved, checkpoint_id=source, no_dist=True)
    weights = {name: saved[key] for key, name in _ENDS.items()}
    groups, head, hidden = config["num_key_value_heads"], config["head_dim"], config["hidden_size"]
    for layer in range(config["num_hidden_layers"]):
        own = {name: saved[f"decoder.layers.{key}"][layer] for key, name in _AS_THEY_ARE.items()}
        by_group = saved[f"decoder.layers.{_QKV}"][layer].view(groups, -1, hidden)
        for name, rows in zip("qkv", by_group.split([by_group.shape[1] - 2 * head, head, head], 1), strict=True):
            own[f"self_attn.{name}_proj.weight"] = rows.reshape(-1, hidden)
        for expert in range(config["num_experts"]):
            gate, up = saved[f"decoder.layers.{_FC1}"][layer, expert].chunk(2)
            for name, matrix in (("gate", gate), ("up", up), ("down", saved[f"decoder.layers.{_FC2}"][layer, expert])):
                own[f"mlp.experts.{expert}.{name}_proj.weight"] = matrix
        weights |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    out.mkdir()
    save_file(weights, out / "model.safetensors")
    if syncs:
        with (out / "model.safetensors").open("rb") as file:
            os.fsync(file.fileno())


def convert(source: Path, out: Path, config: dict, form: str = "bf16", **options: object) -> None:
    shardload.export_checkpoint(shardload.open_checkpoint(source, config=config), out, form, **options)


def start_of_conversion(source: Path, out: Path) -> Run:
    """Open and plan all of a trillion weights, and convert the first few. The rest take the same buffers."""

    def stop_early(done: int, total: int) -> None:
        if 2 * done > WRITTEN_OF_TRILLION:
            raise Enough

    def work() -> None:
        with suppress(Enough):
            convert(source, out, TRILLION, progress=stop_early)

    assert callable(shardload.export_checkpoint)  # so that it is imported before the memory is counted
    return measure(work)


def in_a_fresh_process(source: Path, out: Path) -> tuple[str, str]:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        run = fresh.submit(start_of_conversion, source, out).result()
    return f"{run.seconds:.0f} s", f"{run.peak_bytes / MIB:,.0f} MiB"


def main(root: Path) -> None:
    source, out = write_folder(root / "billion", BILLION), root / "out"
    convert(source, root / "ours", BILLION)
    with_torch(source, out)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (root / "ours", out))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    count = sum(tensor.numel() for tensor in ours.values())
    del ours, theirs
    shutil.rmtree(root / "ours")

    contenders = {
        "shardload, to bf16": lambda: convert(source, out, BILLION),
        "shardload, to FP8": lambda: convert(source, out, BILLION, "fp8_dynamic"),
        "torch's DCP reader, to bf16": lambda: with_torch(source, out),
        "The same, left in the page cache": lambda: with_torch(source, out, syncs=False),
        "Only writing as many bytes to the disk": lambda: write_and_sync(out / "bytes", 2 * count),
    }
    runs = best_runs(contenders, 5, lambda: shutil.rmtree(out))
    rows = [(name, f"{run.seconds:.2f} s", f"{run.peak_bytes / MIB:,.0f} MiB") for name, run in runs.items()]
    shutil.rmtree(source)
    source = write_folder(root / "trillion", TRILLION, shares_bytes=True)
    rows.append(("The first 2 GiB of a trillion", *in_a_fresh_process(source, root / "large")))
    add_save_plans(source)
    rows.append(("The same, as 0.16 saves it", *in_a_fresh_process(source, root / "large")))
    print(table((f"Converting {count / 1e9:.2f} billion weights", "Time", "Extra memory"), rows))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        main(Path(scratch))
