"""A trainer that publishes, and its exports, which say what each version must have."""

import warnings

import safetensors.torch
import torch

from shardload import WeightPublisher, from_tensors, open_checkpoint
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.syncing import exported, trainer


def nudge(state, step, share=0.05):
    """Move a few values of each tensor by a tenth of its spread, in the same way on every rank."""
    generator = torch.Generator().manual_seed(step)
    for tensor in state.values():
        is_moved = torch.rand(tensor.shape, generator=generator) < share
        tensor += is_moved * torch.randn(tensor.shape, generator=generator) * (tensor.float().std() / 10 + 1e-3)


class Run:
    """`publish` takes a step first. `exports[n]` is the export of version n."""

    def __init__(self, root, form="w4a16", state_and_config=None, like=None, **options):
        self.root, self.store, self.exports = root, root / "store", {}
        self.state, self.config = state_and_config or trainer(num_hidden_layers=1)
        self.like = like or exported(self.state, self.config, root / "like", form)
        self.publisher = self.new_publisher(**options)

    def new_publisher(self, **options):
        source = from_tensors(self.state, self.config)
        return WeightPublisher(source, self.store, self.like, allow="stale_scales", **options)

    def publish(self, times=1):
        for _ in range(times):
            nudge(self.state, len(self.exports))
            with warnings.catch_warnings(action="ignore"):
                report = self.publisher.publish()
            folder = self.root / f"export-{report.version}"
            self.exports[report.version] = exported(self.state, self.config, folder, self.like, allow="stale_scales")
        return report

    def file(self, version, pattern="*.delta"):
        (path,) = self.store.glob(f"data/{version:08}-*/{pattern}")
        return path

    def check(self, *versions):
        for version in versions or self.exports:
            assert_same_weights(tensors_in(self.store, version), stored_tensors(self.exports[version]))


def tensors_in(store, version=None):
    """A version's stored tensors, as safetensors reads its files."""
    tensors = {}
    for file in open_checkpoint(store, revision=version and str(version)).files.values():
        contents = bytearray(file.size)
        file.read_into([(0, memoryview(contents))])
        tensors |= safetensors.torch.load(bytes(contents))
    return tensors


def files_in(store):
    return sorted(path for path in store.rglob("*") if path.is_file())


def versions_of(store):
    return sorted(int(path.stem) for path in store.glob("versions/[0-9]*.json"))
