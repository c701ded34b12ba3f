import torch

from benchmarks import int4_peers, result_file, run_all, suites
from fused_vendor.integrations.checkpoints import layout_of
from fused_vendor.tools.workloads import problem_of, tensor_maker
from tests.four_bit.support import REFERENCE, Kind
from tests.support import H100


def test_the_suite_runs_and_triton_takes_every_case(tmp_path):
    quick = "--device", "cpu", "--iters", "11", "--warmup", "0"
    assert run_all.main([*quick, "--suite", "int4", "--json", str(tmp_path / "a.json")]) == 0
    ops = [case["op"] for case in result_file.load(tmp_path / "a.json")["cases"]]
    assert ops == ["int4_linear", "mxfp4_extended_moe"]
    for case in suites.SUITES["int4"][::5]:
        problem = problem_of(case.op, case.make_inputs(tensor_maker(torch.bfloat16, "meta"))[0], H100)
        assert not case.op.implementation("triton").decline(problem)


def test_the_peers_get_the_same_weight_in_gptqs_form():
    weight, values = Kind("int4", 32, zeros=True).random(REFERENCE, 16, 64)
    words, scales, zeros, *sizes = int4_peers.Gptq.of(weight.data, weight.scale, weight.zeros)
    layout = layout_of({"quant_method": "gptq", "checkpoint_format": "gptq_v2"})
    again = layout.read(torch.float32, words, scales, int4_peers._words(zeros), None)
    assert sizes == [16, 64, 32] and torch.equal(again.dequantize(), values)
