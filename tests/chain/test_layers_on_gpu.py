"""On a GPU, a compiled decoder's layer is five launches, and as close to float32 as eager is."""

import copy

import pytest
import torch

from tests.chain.layers import ERROR_FACTOR
from tests.chain.models import LAYERS, decode_step, decoder
from tests.compile.support import compiled
from tests.fp8.support import relative_error
from tests.support import GPU

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "vocab_size": 4096}


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_layer_is_five_launches(family):
    torch.compiler.reset()
    model = decoder(family, GPU, **SIZES)
    step = decode_step(model, compiled(model, {}))
    exact = decode_step(copy.deepcopy(model).float())().double()
    assert relative_error(step(), exact) <= ERROR_FACTOR * relative_error(decode_step(model)(), exact)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    names = [each.name for each in sorted(kernels, key=lambda each: each.time_range.start)]
    # The mask may be computed as late as just before the first attention.
    kinds = "".join("g" if "streaming_gemm" in each else "a" if "fv::" in each else "-" for each in names)
    assert ("gaggg" * LAYERS)[1:] + "g" in kinds, names
