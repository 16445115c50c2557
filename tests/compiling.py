"""Compiles the Triton kernel for GPUs that need not be here. It must run outside Triton's interpreter."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shardload import open_checkpoint
from shardload.kernels import gpu, triton_kernel
from tests.making import COMMITTED

SAMPLES = {
    "ct-glm_moe_dsa-w3a16-g32-asym": torch.bfloat16,
    "gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel": torch.float16,
    "modelopt-gptoss-fp8_pc_pt": torch.float32,
    "modelopt-llama4-nvfp4": torch.bfloat16,
    "mxfp4-gptoss": torch.bfloat16,
}

for name, dtype in SAMPLES.items():
    encoding = next(each.encoding for each in open_checkpoint(COMMITTED / name).weights.values() if "/" in each.format)
    constants = gpu.constants(encoding, dtype, encoding.transposed)
    signature = {"staged": "*u8", "jobs": "*i64", **dict.fromkeys(constants, "constexpr")}
    for architecture in (80, 90):
        source = ASTSource(triton_kernel.decode, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"enable_fp_fusion": False})
        assert compiled.asm["cubin"]
        # Either would change the bits.
        assert "fma." not in compiled.asm["ptx"]
        assert ".ftz" not in compiled.asm["ptx"]
        print(f"{encoding.label}: sm_{architecture}")
