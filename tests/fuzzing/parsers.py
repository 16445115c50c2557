"""Damaged headers, indexes, configs and manifests. What still loads must be what independent decoders read."""

import hashlib
import json
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from safetensors.torch import save_file

from shardload import Layout, load_shard, open_checkpoint
from shardload.checkpoint.discovery import FileDiscovery
from shardload.cli.check import diagnose
from shardload.ranks.communicator import Communicator
from shardload.sharding.snapshot_v1 import checksum
from shardload.verify.oracle import Oracle, count_differences
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.making import QUANTIZED, REFERENCES, ROOT, split_in_two

_NUMBERS = [0, 1, -1, 2, 3, 4, 7, 8, 16, 32, 64, 128, 2**31, 2**63, 10**30, 0.5, float("inf"), float("nan")]
_WORDS = [
    "",
    "x",
    "re:(",
    "re:.*",
    "../x",
    "\0",
    "\ud800",
    "4",
    "I32",
    "BF16",
    "U8",
    "group",
    "block",
    "channel",
    "fp8",
]
_VALUES = [None, True, False, *_NUMBERS, *_WORDS, [], {}]
_SAMPLES = tempfile.TemporaryDirectory()
_SNAPSHOT = ROOT / "tests" / "stored" / "snapshot-1"


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def mutated(rng, text):
    """Mostly changes that keep it JSON, which get further."""
    if rng.random() < 0.15:
        at = rng.randrange(len(text))
        return (
            text[:at]
            + rng.choice([b"", rng.randbytes(1), text[at : at + 30], b'"', b"9"])
            + text[at + rng.choice([0, 1, 1, 20]) :]
        )
    content = json.loads(text)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        focus = content.get("quantization_config") if rng.random() < 0.6 else None
        places = list(_places(focus)) or list(_places(content))
        if not places:
            break
        (holder, key), (donor, other) = rng.choices(places, k=2)
        value, change = holder[key], rng.randrange(6)
        if change == 0:
            del holder[key]
        elif change == 1 and isinstance(holder, dict):
            holder[rng.choice([key + "x", key[:-1], key.replace("0", "9"), str(other), key.rpartition("_")[0]])] = (
                holder.pop(key)
            )
        elif change == 2 and type(value) in (int, list):
            holder[key] = (
                value[::-1] if isinstance(value, list) else rng.choice([value + 1, value - 1, value * 2, value // 2])
            )
        else:
            holder[key] = json.loads(
                json.dumps(donor[other] if change == 3 else rng.choice([rng.choice(_VALUES), [value]]))
            )
    return json.dumps(content).encode()


@cache
def _sample(name):
    """The checkpoint with only its first layer, which is quicker."""
    folder = Path(
        shutil.copytree(
            REFERENCES[name],
            f"{_SAMPLES.name}/{name}",
            ignore=shutil.ignore_patterns("*safetensors*", "tok*"),
            copy_function=shutil.copyfile,
        )
    )
    folder.chmod(0o755)
    tensors = {
        key: tensor
        for key, tensor in stored_tensors(REFERENCES[name]).items()
        if "layers.0." in key and "vis" not in key
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def _copy(rng, folder):
    shutil.copytree(sample := _sample(rng.choice(QUANTIZED)), folder, dirs_exist_ok=True)
    return sample


def _judge(rng, folder, sample):
    diagnose(FileDiscovery(Communicator(), folder), deep=False)
    checkpoint, packed = open_checkpoint(folder, allow="incomplete_model"), rng.random() < 0.3
    layout = rng.choice([Layout(), Layout(tp=2, ep=2), Layout(tp=2)])
    shard = load_shard(checkpoint, layout, rank=0, packed=packed, regrid=packed)
    values = {name: shard.decode(name) for name in shard.regions}
    names = rng.sample(sorted(values), min(8, len(values)))

    def decoded_from(source):
        oracle = Oracle(str(source))
        return {name: oracle.decode(name, checkpoint.weights[name].shape, values[name].dtype)[0] for name in names}

    try:
        wholes, outcome = decoded_from(folder), "right"
    except Exception:  # the libraries also refuse damage to settings that decide no value
        wholes, outcome = decoded_from(sample), "as before the damage"
    assert [name for name, whole in wholes.items() if count_differences(values[name], whole, shard.regions[name])] == []
    return outcome


def header(rng, folder):
    sample, path = _copy(rng, folder), folder / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    text = mutated(rng, data[8:end])
    length = len(text) if rng.random() < 0.95 else rng.choice([0, len(text) - 1, len(data), rng.getrandbits(64)])
    path.write_bytes(length.to_bytes(8, "little") + text + data[end:])
    return _judge(rng, folder, sample)


def index(rng, folder):
    sample = _copy(rng, folder)
    path = split_in_two(folder) / "model.safetensors.index.json"
    path.write_bytes(mutated(rng, path.read_bytes()))
    return _judge(rng, folder, sample)


def config(rng, folder):
    sample, side = _copy(rng, folder), folder / "hf_quant_config.json"
    path = side if side.exists() and rng.random() < 0.3 else folder / "config.json"
    path.write_bytes(mutated(rng, path.read_bytes()))
    return _judge(rng, folder, sample)


def manifest(rng, folder):
    """A forgery, whose checksums are made to match, may say anything, but must crash nothing."""
    shutil.copytree(_SNAPSHOT, folder, dirs_exist_ok=True)
    path, kind = folder / "shardload-snapshot.json", rng.choice(["damaged", "forged manifest", "forged record"])
    content, forged = json.loads(path.read_bytes()), kind != "damaged"
    record = folder / content["ranks"][1]["record"]
    if kind == "forged record":
        record.write_bytes(mutated(rng, record.read_bytes()))
        content["ranks"][1]["record_sha256"] = hashlib.sha256(record.read_bytes()).hexdigest()
    text = json.dumps(content).encode() if kind == "forged record" else mutated(rng, path.read_bytes())
    with suppress(ValueError):
        content = json.loads(text)
        text = json.dumps(content | {"sha256": checksum(content)}).encode() if forged else text
    path.write_bytes(text)
    diagnose(FileDiscovery(Communicator(), folder), deep=False)
    options = {"rank": 1, "stack_experts": True, "packed": True, "regrid": True}
    shard, original = (load_shard(source, Layout(tp=2), **options) for source in (folder, _SNAPSHOT))
    values = {name: shard.decode(name) for name in shard.regions}
    assert_same_weights(shard.tensors, original.tensors)
    if not forged:
        assert_same_weights(values, {name: original.decode(name) for name in original.regions})
        assert (shard.config, shard.regions) == (original.config, original.regions)
    return "forged, and harmless" if forged else "right"
