"""Compiles the Triton kernel for GPUs that need not be here. It must run outside Triton's interpreter."""

import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shardload import Layout, open_checkpoint, plan_shard
from shardload.core.compile import compile_copies
from shardload.kernels import gpu
from shardload.kernels.grids import Numbers
from shardload.kernels.jobs import Op
from shardload.kernels.triton_measure import cost_block, survey_block
from shardload.kernels.triton_round import round_block
from shardload.sharding.plan import contents_of
from tests.support.making import COMMITTED, MORE

SAMPLES = {
    "ct-glm_moe_dsa-w3a16-g32-asym": torch.bfloat16,
    "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel": torch.float16,
    "modelopt-gptoss-fp8_pc_pt": torch.float32,
    "modelopt-llama4-nvfp4": torch.bfloat16,
    "mxfp4-gptoss": torch.bfloat16,
}


def operations_of(name, **options):
    plan = plan_shard(open_checkpoint(COMMITTED / name), Layout(etp=3), 1, dtype=SAMPLES[name], **options)
    return compile_copies(contents_of(plan).copies).operations


decoding = [
    next(operation for operation in operations_of(name) if operation.source and operation.source.quantized)
    for name in SAMPLES
]
for name in ("bnb-qwen3_moe-nf4-double", "bnb-qwen3_moe-int8"):
    operations = compile_copies(contents_of(plan_shard(open_checkpoint(MORE[name]), Layout(), 0)).copies).operations
    decoding.append(next(operation for operation in operations if operation.source.quantized))
decoding[-1] = replace(decoding[-1], source=replace(decoding[-1].source, divides=True))
converting = next(
    operation for operation in operations_of("modelopt-gptoss-fp8_pc_pt") if not operation.source.quantized
)
packing = [operation for name in list(SAMPLES)[:2] for operation in operations_of(name, packed=True, regrid=True)]
kinds = {
    (operation.op, operation.dtype.itemsize, operation.into and operation.into.packed_axis): operation
    for operation in packing
}
assert {op for op, _, _ in kinds} >= {Op.FILL, Op.COPY, Op.REPACK, Op.REGROUP}

kernels = [
    (
        operation.op.name,
        gpu._KERNELS[operation.op],
        {"staged": "*u8", "jobs": "*i64"},
        gpu.constants(operation, 64 if operation.source and operation.source.transposed else 8),
    )
    for operation in (*decoding, converting, *kinds.values())
]
SIZES = ("i32",) * 4
for values, has_zeros, numbers in (
    ("*i16", True, Numbers(4, -8.0, 7.0, 8)),
    ("*i32", False, Numbers(8, -448.0, 448.0, 0, 3, -6)),
):
    grid = values, "*fp32", "*fp32"
    rounding = {
        round_block: (
            (*grid, "*u8", "*fp32", "*u8", "*fp32", *SIZES, "i64", "i32", "i32"),
            (8 // numbers.bits, has_zeros, True, has_zeros, True, *numbers, 16, 128),
        ),
        survey_block: ((*grid, "*i64", *SIZES), (has_zeros, *numbers, 64, 32)),
        cost_block: ((*grid, "*fp32", "*i64", *SIZES, "i32"), (3, 8, True, 4096.0, 0.004, has_zeros, *numbers, 64, 32)),
    }
    for kernel, (types, constants) in rounding.items():
        arguments = dict(zip(kernel.arg_names[: len(types)], types, strict=True))
        kernels.append(("ROUND", kernel, arguments, dict(zip(kernel.arg_names[len(types) :], constants, strict=True))))

for name, kernel, arguments, constants in kernels:
    for architecture in (80, 90):
        source = ASTSource(kernel, arguments | dict.fromkeys(constants, "constexpr"), constants)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"enable_fp_fusion": False})
        assert compiled.asm["cubin"]
        # Either would change the bits.
        assert "fma." not in compiled.asm["ptx"]
        assert ".ftz" not in compiled.asm["ptx"]
        print(f"{name}: sm_{architecture}")
