"""Compiles the Triton kernel for GPUs that need not be here. It must run outside Triton's interpreter."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shardload import Layout, open_checkpoint, plan_shard
from shardload.core.compile import compile_copies
from shardload.kernels import gpu
from shardload.kernels.jobs import Op
from tests.making import COMMITTED

SAMPLES = {
    "ct-glm_moe_dsa-w3a16-g32-asym": torch.bfloat16,
    "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel": torch.float16,
    "modelopt-gptoss-fp8_pc_pt": torch.float32,
    "modelopt-llama4-nvfp4": torch.bfloat16,
    "mxfp4-gptoss": torch.bfloat16,
}


def operations_of(name, **options):
    plan = plan_shard(open_checkpoint(COMMITTED / name), Layout(etp=3), 1, dtype=SAMPLES[name], **options)
    return compile_copies(plan._copies).operations


decoding = [next(each for each in operations_of(name) if each.source and each.source.quantized) for name in SAMPLES]
converting = next(each for each in operations_of("modelopt-gptoss-fp8_pc_pt") if not each.source.quantized)
packing = [each for name in list(SAMPLES)[:2] for each in operations_of(name, packed=True, regrid=True)]
kinds = {(each.op, each.dtype.itemsize, each.into and each.into.packed_axis): each for each in packing}
assert {op for op, _, _ in kinds} >= {Op.FILL, Op.COPY, Op.REPACK, Op.REGROUP}

for operation in (*decoding, converting, *kinds.values()):
    constants = gpu.constants(operation, 64 if operation.source and operation.source.transposed else 8)
    signature = {"staged": "*u8", "jobs": "*i64", **dict.fromkeys(constants, "constexpr")}
    for architecture in (80, 90):
        source = ASTSource(gpu._KERNELS[operation.op], signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"enable_fp_fusion": False})
        assert compiled.asm["cubin"]
        # Either would change the bits.
        assert "fma." not in compiled.asm["ptx"]
        assert ".ftz" not in compiled.asm["ptx"]
        print(f"{operation.op.name}: sm_{architecture}")
