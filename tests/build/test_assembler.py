"""The faults of NVIDIA's assembler that backends/triton/ptx.py steers around, seen in the machine code.

These need no GPU, so they also show whether a Triton that has never run here brings an assembler with them.
"""

import re
import subprocess

import pytest
import torch

from fused_vendor.backends.triton import ptx
from fused_vendor.core.op import OPS, Sample
from fused_vendor.tools.workloads import problem_of
from tests.support import H100, run_python

pytestmark = pytest.mark.compile
PACKED_SUM = """
mov.u32 %r1, %tid.x;
mov.b32 %r2, 5;
add.s16x2 %r3, %r1, %r2;
mov.b32 {%half, _}, %r3;
st.global.u16 [%out], %half;
"""
PRODUCT = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%f0, %f1, %f2, %f3}}, {0}, {0}, 0, 1, 1, 0, 0;"
# One address in shared memory, described once with one swizzle, and twice with another.
TWO_LAYOUTS = f"""
mov.u32 %r1, tiles;
bfe.u32 %r2, %r1, 4, 14;
cvt.u64.u32 %rd0, %r2;
add.s64 %rd1, %rd0, {0x4000004000000002};
add.s64 %rd2, %rd0, {0xC000001000000020 - 2**64};
add.s64 %rd3, %rd0, {0xC000001000000040 - 2**64};
wgmma.fence.sync.aligned;
{"".join(PRODUCT.format(f"%rd{i}") for i in (1, 2, 3))}
wgmma.commit_group.sync.aligned;
wgmma.wait_group.sync.aligned 0;
st.global.v4.f32 [%out], {{%f0, %f1, %f2, %f3}};
"""


def tool(name):
    import triton

    return getattr(triton.knobs.nvidia, name)


def machine_code(cubin):
    return subprocess.check_output([tool("nvdisasm").path, "--print-code", cubin], text=True)


def assembled(body, folder):
    (folder / "case.ptx").write_text(f"""
.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 tiles[];
.visible .entry kernel(.param .u64 out) {{
.reg .b16 %half; .reg .b32 %r<4>; .reg .b64 %rd<4>, %out; .reg .f32 %f<4>;
ld.param.u64 %out, [out];
{body}
}}""")
    subprocess.run(
        [tool("ptxas").path, "--gpu-name=sm_90a", "case.ptx", "-o", "case.cubin"], cwd=folder, check=True
    )
    return folder / "case.cubin"


def ptxas_version():
    return tuple(map(int, tool("ptxas").version.split(".")))


def test_a_packed_sum_keeps_its_constant(tmp_path):
    def adds_five(body):
        return bool(re.search(r"ADD.*, 0x5\b", machine_code(assembled(body, tmp_path))))

    assert adds_five(ptx.mended(PACKED_SUM))
    if ptxas_version() <= (13, 0):
        assert not adds_five(PACKED_SUM)


def test_descriptors_of_two_layouts_keep_their_address(tmp_path):
    def reads_an_unwritten_register(body):
        """The code has no branch, and an instruction's first operand is what it writes."""
        written = set()
        for name, first, rest in re.findall(
            r"\*/\s+(\S+) UR(\d+),(.*);", machine_code(assembled(body, tmp_path))
        ):
            if not written >= set(map(int, re.findall(r"UR(\d+)", rest))):
                return True
            written |= {int(first), int(first) + name.endswith(".64")}
        return False

    assert not reads_an_unwritten_register(ptx.mended(TWO_LAYOUTS))
    assert reads_an_unwritten_register(TWO_LAYOUTS) == (ptxas_version() <= (12, 8))


def test_only_a_product_of_registers_is_waited_for():
    shared = f"{PRODUCT.format('%rd1')} wgmma.commit_group.sync.aligned;"
    registers = shared.replace("%rd1,", "{%r0, %r1, %r2, %r3},", 1)
    wait = " wgmma.wait_group.sync.aligned 0;"
    assert ptx.mended(shared + registers + shared) == shared + registers + wait + shared


def print_ptx_of_the_calls_that_were_wrong():
    from triton.backends.compiler import GPUTarget

    from fused_vendor.backends.triton.compiler import compile_kernel

    def halves(*shapes):
        return tuple(torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes)

    samples = {
        "conv2d": Sample("", halves((2, 3, 224, 224), (16, 3, 3, 3)), {"stride": 2, "padding": 1}),
        "attention": Sample("", halves((1, 2, 70, 47), (1, 2, 200, 47), (1, 2, 200, 7))),
    }
    for name, sample in samples.items():
        problem, triton = problem_of(OPS[name], sample, H100), OPS[name].implementation("triton")
        (call,) = triton.kernel_calls(problem, triton.default_config(problem))
        print(compile_kernel(call, GPUTarget("cuda", 90, 32)).asm["ptx"], end="\f")


def test_real_kernels_reach_the_assembler_without_those_instructions():
    """Its patterns are looser than the rewrites' own, in case a new Triton writes its PTX another way."""
    script = "from tests.build.test_assembler import *; print_ptx_of_the_calls_that_were_wrong()"
    convolution, attention, _ = run_python("-c", script, TRITON_INTERPRET=None).stdout.split("\f")
    for text in (convolution, attention):
        assert not re.search(r"\.[su]16x2", text)
        assert len({int(each) >> 32 for each in re.findall(r"add\.[su]64[^;]*\s(-?\d{12,});", text)}) <= 1
    assert "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" in attention
