"""Saves torch's own sample inputs: python -m tests.opinfo_samples FILE NAME...

This is a program of its own because importing torch's test database freezes the flags of `torch.backends`,
changes warning filters and seeds every random generator.
"""

import sys

import torch


def samples_by_name(names):
    """Each sample is the arguments and keywords of torch's function, in float32."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    found = {}
    for info in op_db:
        if (name := info.name.removeprefix("nn.functional.")) in names and not info.variant_test_name:
            samples = info.sample_inputs("cpu", torch.float32)
            found[name] = [((each.input, *each.args), each.kwargs) for each in samples]
    for info in module_db:
        if (name := info.name.removeprefix("nn.")) in names:
            samples = info.module_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=False, training=False
            )
            found[name] = [cell_call(info.module_cls, each) for each in samples]
    return found


def cell_call(kind, sample):
    cell = kind(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    options = {"nonlinearity": cell.nonlinearity} if kind is torch.nn.RNNCell else {}
    return (*sample.forward_input.args, *[each.detach() for each in cell.parameters()]), options


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save(samples_by_name(sys.argv[2:]), sys.argv[1])
