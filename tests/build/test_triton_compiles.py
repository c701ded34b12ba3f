"""The Triton kernels compile for each GPU. That takes a process of its own, where the interpreter is off."""

import pytest
import torch

from fused_vendor.backends.triton import gradients
from fused_vendor.backends.triton.calls import Pointer
from fused_vendor.core.op import OPS, Sample, operators
from fused_vendor.core.quantized import quantize
from fused_vendor.ops.modulated_norm import MODULATED_NORM
from fused_vendor.ops.normed_rotary import NORMED_ROTARY
from fused_vendor.ops.rotary import ROTARY
from fused_vendor.tools.coverage import HARDWARE
from fused_vendor.tools.workloads import GemmWorkload, problem_of, tensor_maker
from tests.support import H100, run_python, thorough

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}
PRIVATE_OPS = (ROTARY, NORMED_ROTARY, MODULATED_NORM)
PACKED_OPS = ("paged_attention", "varlen_attention")


def kernel_call(op, problem):
    implementation = op.implementation("triton")
    return implementation.kernel_calls(problem, implementation.default_config(problem))[0]


def calls_for(device):
    """The largest tiles, activations that use PTX where they may, and each entry of each op once."""
    workloads = [
        GemmWorkload(4096, 4096, 4096, "gelu_tanh", output_scale=True, residual=True, transposed_weight=True),
        GemmWorkload(4096, 4096, 4096, "silu", gated=True),
    ]
    calls = [kernel_call(each.op, each.problem(torch.bfloat16, device)) for each in workloads]
    for op in (op for op in (*OPS.values(), *PRIVATE_OPS) if op.name not in ("mlp", *PACKED_OPS)):
        triton, entries = op.implementation("triton"), {}
        samples = list(op.samples(tensor_maker(torch.bfloat16, "meta")))
        for sample in sorted(samples, key=lambda sample: sample.kwargs.get("activation") != "silu"):
            problem = problem_of(op, sample, device)
            for config in (triton.default_config(problem), *triton.configs(problem)):
                entries = {call.kernel: call for call in triton.kernel_calls(problem, config)} | entries
        assert len(entries) == len(triton.entries)
        calls += entries.values()
    return calls


def fp8_calls_for(device):
    """Between them, the quantiser, both products, both kinds of scale, and x in FP8 and in 16 bits."""
    calls = []
    for workload in (
        GemmWorkload(4096, 4096, 4096, "gelu_tanh", residual=True, scheme="block"),
        GemmWorkload(16, 4096, 4096, "silu", gated=True, scheme="row"),
    ):
        triton, problem = workload.op.implementation("triton"), workload.problem(torch.bfloat16, device)
        calls += triton.kernel_calls(problem, triton.default_config(problem))
    make, triton = tensor_maker(torch.bfloat16, "meta"), operators()["fp8_moe"].implementation("triton")
    weights = quantize(make(8, 1536, 2048), "block"), quantize(make(8, 2048, 768), "block")
    for tokens, kernel in ((1, "down_and_sum"), (4096, "experts_up")):
        sample = Sample("", (make(tokens, 2048), *weights, make(tokens, 2).long(), make(tokens, 2)))
        problem = problem_of(operators()["fp8_moe"], sample, device)
        calls += [
            each
            for each in triton.kernel_calls(problem, triton.default_config(problem))
            if each.kernel == kernel
        ]
    return calls


def skipping_attention_calls_for(device):
    op, make = OPS["attention"], tensor_maker(torch.bfloat16, "meta")
    tensors = (make(2, 8, 1, 128), make(2, 2, 1024, 128), make(2, 2, 1024, 128), make(2, 1, 1, 1024) > 0)
    problem, triton = problem_of(op, Sample("decode", tensors), device), op.implementation("triton")
    return triton.kernel_calls(problem, triton.default_config(problem))[:1]


def packed_attention_calls_for(device):
    """The two ops share a kernel that is slow to compile, so the untested GPUs get only its smallest tile."""
    calls = []
    for op in map(OPS.get, PACKED_OPS[: 1 + device.is_hopper]):
        problem = problem_of(op, next(op.samples(tensor_maker(torch.bfloat16, "meta"))), device)
        configs = op.implementation("triton").configs(problem)
        calls += op.implementation("triton").kernel_calls(problem, configs[0 if device.is_hopper else -1])
    return calls


def backward_calls():
    half, single = Pointer(torch.bfloat16), Pointer(torch.float32)
    pointers = {
        "bias_act_backward": [half] * 4 + [single],
        "norm_backward": [half] * 6 + [single] * 2,
        "softmax_backward": [half] * 3,
    }
    scalars = {
        "ACTIVATION": "gelu_tanh",
        "CENTRED": True,
        "LOG": False,
        "COLS": 1024,
        "eps": 1e-5,
        "scale": 1.0,
    }
    return [gradients.kernel_call(name, 1, each, 64, 1000, **scalars) for name, each in pointers.items()]


def compile_all(name):
    from triton.backends.compiler import GPUTarget

    from fused_vendor.backends.triton.compiler import compile_kernel

    calls, target = calls_for(HARDWARE[name]) + backward_calls(), GPUTarget(*TARGETS[name])
    calls += fp8_calls_for(HARDWARE[name]) + skipping_attention_calls_for(HARDWARE[name])
    calls += packed_attention_calls_for(HARDWARE[name])
    for call in calls:
        metadata = compile_kernel(call, target).metadata
        assert metadata.shared <= HARDWARE[name].shared_bytes and metadata.enable_fp_fusion, call
    print(len(calls))


def count_kernels_over_row_counts():
    for name in ("bias_act", "add_layer_norm", "masked_softmax"):
        op, sources = OPS[name], set()
        for rows in (1, 2, 15, 16, 17, 1000, 2**20):
            x = torch.empty(rows, 768, device="meta")
            tensors = [{"x": x, "residual": x, "mask": x > 0}.get(each) for each in op.tensor_names]
            options = {"bias_act": ("gelu",), "add_layer_norm": (1e-5, None), "masked_softmax": (1.0,)}[name]
            call = kernel_call(op, op.describe(H100, tuple(tensors), options))
            sources.add(str((call.signature(), call.options)))
        print(len(sources))


def in_new_process(function, *arguments):
    script = f"from tests.build.test_triton_compiles import *; {function.__name__}(*{arguments})"
    # With the default off, as a coming Triton has it, each kernel must ask for fused multiply-adds.
    return run_python("-c", script, TRITON_INTERPRET=None, TRITON_DEFAULT_FP_FUSION=0).stdout.split()


@pytest.mark.compile
@pytest.mark.parametrize("gpu", ["sm_90", "sm_80", *thorough("sm_100", "gfx942")])
def test_each_kernel_compiles_and_fits_in_shared_memory(gpu):
    assert int(in_new_process(compile_all, gpu)[-1]) > len(OPS)


def test_a_new_row_count_compiles_nothing():
    assert in_new_process(count_kernels_over_row_counts) == ["1"] * 3
