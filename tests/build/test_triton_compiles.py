"""The Triton kernels compile for Hopper. This takes a process of its own, where the interpreter is off."""

import pytest
import torch

from fused_vendor.registry import OPS
from fused_vendor.workloads import GemmWorkload, problem_of, tensor_maker
from tests.support import H100, run_python


def kernel_call(op, problem):
    implementation = op.implementation("triton")
    return implementation.kernel_calls(problem, implementation.default_config(problem))[0]


def compile_all():
    import triton
    from triton.backends.compiler import GPUTarget

    workloads = [
        GemmWorkload(4096, 4096, 4096, "gelu_tanh", residual=True),
        GemmWorkload(4096, 4096, 4096, "gelu", output_scale=True, residual=True, transposed_weight=True),
        GemmWorkload(4096, 4096, 4096, "silu", gated=True),
    ]
    calls = [kernel_call(each.op, each.problem(torch.bfloat16, H100)) for each in workloads]
    for op in OPS.values():
        samples = list(op.samples(tensor_maker(torch.bfloat16, "meta")))
        if op.name != "mlp":
            calls += [kernel_call(op, problem_of(op, each, H100)) for each in (samples[0], samples[-1])]
    for call in calls:
        kernel = triton.compile(call.source(), target=GPUTarget("cuda", 90, 32), options=call.options)
        assert kernel.metadata.shared <= H100.shared_bytes, call
    compile_backward_kernels()
    print(len(calls))


def compile_backward_kernels():
    import triton
    from triton.backends.compiler import GPUTarget

    from fused_vendor.triton_kernels import gradients

    constants = {"ACTIVATION": "gelu_tanh", "CENTRED": True, "LOG": False, "COLS": 1024}
    types = {
        "rows": "i32",
        "width": "i32",
        "eps": "fp32",
        "scale": "fp32",
        **dict.fromkeys(constants, "constexpr"),
    }
    for kernel in (gradients.bias_act_backward, gradients.norm_backward, gradients.softmax_backward):
        signature = {
            name: types.get(name, "*fp32" if "parts" in name else "*bf16") for name in kernel.arg_names
        }
        given = {name: value for name, value in constants.items() if name in signature}
        triton.compile(triton.compiler.ASTSource(kernel, signature, given), target=GPUTarget("cuda", 90, 32))


def count_kernels_over_row_counts():
    for name in ("bias_act", "add_layer_norm", "masked_softmax"):
        op, sources = OPS[name], set()
        for rows in (1, 2, 15, 16, 17, 1000, 2**20):
            x = torch.empty(rows, 768, device="meta")
            tensors = [{"x": x, "residual": x, "mask": x > 0}.get(each) for each in op.tensor_names]
            options = {"bias_act": ("gelu",), "add_layer_norm": (1e-5, None), "masked_softmax": (1.0,)}[name]
            call = kernel_call(op, op.describe(H100, tuple(tensors), options, None))
            sources.add((call.source().hash(), str(call.options)))
        print(len(sources))


def in_new_process(function):
    script = f"from tests.build.test_triton_compiles import *; {function.__name__}()"
    return run_python("-c", script, TRITON_INTERPRET=None).stdout.split()


@pytest.mark.compile
def test_each_kernel_compiles_and_fits_in_shared_memory():
    assert int(in_new_process(compile_all)[-1]) > len(OPS)


def test_a_new_row_count_compiles_nothing():
    assert in_new_process(count_kernels_over_row_counts) == ["1"] * 3
