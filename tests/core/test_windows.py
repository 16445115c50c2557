"""Columns are cut out before they cross a bus. Here the CPU's kernels read those windows, as a GPU's would."""

import random
from unittest import mock

import pytest

from shardload import Layout, LayoutError, load_shard, open_checkpoint
from shardload.core import staging
from shardload.core.program import Program
from tests.support.checking import assert_same_weights, same_bits
from tests.support.decoding import random_slice
from tests.support.making import MORE, REFERENCES

pytestmark = pytest.mark.filterwarnings("ignore:.*quantizes activations")


def as_onto_a_gpu(function, *args, **options):
    with mock.patch.object(Program, "crosses_a_bus", True):
        return function(*args, **options)


@pytest.mark.parametrize("name", REFERENCES | MORE)
def test_any_box_of_any_encoding_keeps_its_bits(name, kernel):
    checkpoint, rng = open_checkpoint((REFERENCES | MORE)[name]), random.Random(name)
    for weight in {(weight.format, weight.shape): weight for weight in checkpoint.weights.values()}.values():
        for _ in range(3):
            box = [random_slice(rng, size) for size in weight.shape]
            assert same_bits(as_onto_a_gpu(checkpoint.read, weight.name, box), checkpoint.read(weight.name, box)), box


@pytest.mark.parametrize("name", REFERENCES)
def test_dense_and_packed_shards_keep_their_bits(name):
    compared = 0
    with mock.patch.object(staging, "copy_rectangles", wraps=staging.copy_rectangles) as cut:
        for layout in (Layout(tp=4), Layout(tp=2, align="group")):
            for options in ({"staging_bytes": 9000}, {"packed": True, "regrid": True, "stack_experts": True}):
                try:
                    expected = load_shard(REFERENCES[name], layout, rank=1, **options)
                except LayoutError:
                    continue
                shard = as_onto_a_gpu(load_shard, REFERENCES[name], layout, rank=1, **options)
                assert_same_weights(shard.tensors, expected.tensors)
                compared += 1
    assert compared
    assert cut.called
