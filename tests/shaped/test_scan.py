import pytest
import torch

from fused_vendor import extras
from tests.support import on_triton


def stepwise(x, decay, input_gain, state_bias, output_gain):
    state, outputs = torch.zeros_like(x[:, 0]), []
    for step in x.unbind(1):
        state = decay * state + (1 - decay) * (input_gain * step + state_bias)
        outputs.append(output_gain * state)
    return torch.stack(outputs, 1), state


def terms(target, channels):
    return (target.make(channels) + 3).sigmoid(), *target.make(3, channels)


@on_triton((torch.float32,))
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("length", [1, 131])
def test_each_direction_and_merge_against_a_loop(target, backend, length):
    x, given = target.make(1, length, 5), terms(target, 5)
    (forward, last), (backward, first) = stepwise(x, *given), stepwise(x.flip(1), *given)
    backward, both, gate = backward.flip(1), torch.stack([last, first]), target.make(length, 1).sigmoid()
    for options, expected in [
        ({}, (forward, last)),
        ({"direction": "backward"}, (backward, first)),
        ({"direction": "both"}, (forward + backward, both)),
        ({"direction": "both", "merge": "average"}, ((forward + backward) / 2, both)),
        ({"direction": "both", "gate": gate}, (gate * forward + (1 - gate) * backward, both)),
        ({"direction": "both", "gate": 0.25}, (0.25 * forward + 0.75 * backward, both)),
    ]:
        torch.testing.assert_close(extras.ssm_scan(x, *given, **options, backend=backend), expected)


@on_triton((torch.float32,))
def test_a_scan_goes_on_from_a_final_state(target):
    x, given = target.make(1, 50, 5), terms(target, 5)
    head, state = target.run(extras.ssm_scan, x[:, :21], *given)
    tail, state = target.run(extras.ssm_scan, x[:, 21:], *given, initial_state=state)
    torch.testing.assert_close((torch.cat([head, tail], 1), state), stepwise(x, *given))


@on_triton((torch.bfloat16, torch.float32))
@pytest.mark.parametrize("length", [pytest.param(201, marks=pytest.mark.sanitize), 70001])
@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
def test_every_config(target, direction, length):
    x, given = target.make(3, length % 97 if target.device == "cpu" else length, 72), terms(target, 72)
    options = {"direction": direction, "initial_state": target.make(*[2] * (direction == "both"), 3, 72)}
    for config in target.configs(extras.ssm_scan, x, *given, **options):
        target.check(extras.ssm_scan, x, *given, **options, config=config)


@on_triton((torch.float32,))
def test_a_decay_of_0_forgets_and_one_of_1_holds(target):
    x, initial = target.make(1, 140, 2), target.make(1, 2)
    result, _ = target.run(extras.ssm_scan, x, target.tensor([0, 1]), initial_state=initial)
    assert torch.equal(result[..., 0], x[..., 0])
    assert result[..., 1].eq(initial[0, 1]).all()


@on_triton()
def test_a_nan_spoils_only_the_later_steps_of_its_channel(target):
    x = target.make(1, 200, 2)
    x[0, 77, 1] = torch.nan
    result, _ = target.run(extras.ssm_scan, x, 0.5)
    assert result.isnan().nonzero().tolist() == [[0, step, 1] for step in range(77, 200)]


def test_one_compiled_graph_takes_every_length():
    graphs = []
    torch.compiler.reset()
    scan = torch.compile(
        extras.ssm_scan, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True
    )
    for length in (5, 9, 40, 300):
        scan(torch.randn(2, length, 3), torch.rand(3))
    assert len(graphs) == 1
