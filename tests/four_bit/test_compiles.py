"""The kernels on 4-bit weights compile and fit, in a process of its own where the interpreter is off.

`python -m tests.four_bit.test_compiles sm_90 sm_80 gfx942` compiles every configuration.
"""

import sys

import pytest
import torch

from fused_vendor.core.op import operators
from fused_vendor.ops.qkv import QKV_LINEAR_INTO_CACHE
from fused_vendor.tools.coverage import HARDWARE
from fused_vendor.tools.workloads import GemmWorkload, problem_of, tensor_maker
from tests.build.test_triton_compiles import TARGETS
from tests.support import run_python, sample_of


def problems(format, device):
    make, qkv = tensor_maker(torch.bfloat16, "meta"), QKV_LINEAR_INTO_CACHE.in_format[format]
    for gated in (False, True):
        work = GemmWorkload(
            4096, 2880, 576, "silu", residual=not gated, gated=gated, scheme="group", format=format
        )
        yield work.op, work.problem(torch.bfloat16, device)
    sample = sample_of(qkv, "interleaved", make)
    yield qkv, qkv.describe(device, sample.args[:-4], sample.args[-4:])
    experts = operators()[f"{format}_extended_moe"]
    yield experts, problem_of(experts, sample_of(experts, "decode", make), device)


def compile_call(call, gpu):
    from triton.backends.compiler import GPUTarget

    from fused_vendor.backends.triton.compiler import compile_kernel

    kernel = compile_kernel(call, GPUTarget(*TARGETS[gpu]))
    assert kernel.metadata.shared <= HARDWARE[gpu].shared_bytes, call
    assert call.kernel != "four_bit_qkv" or gpu == "gfx942" or "@fails trap" in kernel.asm["ptx"]
    return kernel


def compile_a_few():
    """Between them, each kernel, and each decoder for each GPU."""
    chosen = [("sm_80", "int4", 1), ("sm_90", "int4", 2), ("sm_80", "mxfp4", 0), ("sm_90", "mxfp4", 3)]
    for gpu, format, at in chosen:
        op, problem = [*problems(format, HARDWARE[gpu])][at]
        triton = op.implementation("triton")
        call = triton.kernel_calls(problem, triton.configs(problem)[-1])[0]
        assert ("wgmma" in compile_call(call, gpu).asm["ptx"]) == (gpu == "sm_90")
        print(call.kernel)


@pytest.mark.compile
def test_each_kernel_compiles():
    output = run_python("-m", "tests.four_bit.test_compiles", TRITON_INTERPRET=None).stdout
    assert output.split() == ["four_bit_gated_gemm", "four_bit_qkv", "four_bit_gemm", "experts_up"]


def compile_all(gpu):
    for format in ("int4", "mxfp4"):
        for op, problem in problems(format, HARDWARE[gpu]):
            triton = op.implementation("triton")
            for config in triton.configs(problem):
                for call in triton.kernel_calls(problem, config):
                    print(gpu, op.name, config, call.kernel, compile_call(call, gpu).metadata.shared)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        compile_all(name)
    if not sys.argv[1:]:
        compile_a_few()
