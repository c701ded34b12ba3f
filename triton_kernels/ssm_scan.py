"""The scan state = decay * state + input over [batch, step, channel].

A lane is one (batch, channel), and a thread walks its lanes along a span of steps, RUN at a time, with the
next runs' loads in flight. A tree of scans across threads is slower, for its shuffles and barriers.

Too few lanes to fill the GPU get several spans, which `summarise_spans` first reduces to one state each. For
both directions, a backward walk leaves its state at each run, and the forward walk goes on from those.
States are fp32, and those between kernels are [index, lane].
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.coefficients import coefficient
from fused_vendor.triton_kernels.tiles import at


@triton.jit
def lanes_of(sizes, LANES: tl.constexpr):
    """This program's span, its lanes, and their batch and channel. Spare lanes do again what others do."""
    lanes = sizes[0] * sizes[2]
    blocks = tl.cdiv(lanes, LANES)
    lane = tl.program_id(0) % blocks * LANES + tl.arange(0, LANES)
    return tl.program_id(0) // blocks, lane % lanes, lane // sizes[2] % sizes[0], lane % sizes[2]


@triton.jit
def input_terms(decay, input_gain, state_bias, given, channel, channels):
    fade = coefficient(decay, given[0], channel, channels)
    gain = (1.0 - fade) * coefficient(input_gain, given[1], channel, channels)
    return fade, gain, (1.0 - fade) * coefficient(state_bias, given[2], channel, channels)


@triton.jit
def load_run(first, stride, step, count, RUN: tl.constexpr):
    """`count` is how many steps there are. It is the constant RUN in a whole run, whose masks then vanish."""
    first += step.to(tl.int64) * stride
    values = ()
    for i in tl.static_range(RUN):
        values += (tl.load(first, i < count, 0.0).to(tl.float32),)
        first += stride
    return values


@triton.jit
def initial_state(initial, strides, batch, channel, REVERSE: tl.constexpr):
    state = tl.zeros(channel.shape, tl.float32)
    if initial is not None:
        pointers = at(initial, strides, (batch, channel))
        if REVERSE:
            pointers += strides[2]
        state = tl.load(pointers).to(tl.float32)
    return state


@triton.jit
def summarise_run(summary, values, count, terms, FORWARD: tl.constexpr, BACKWARD: tl.constexpr):
    faded, forward, backward = summary
    for i in tl.static_range(len(values)):
        if FORWARD:  # no span follows a short one, so its steps beyond the end do no harm
            forward = terms[0] * forward + (terms[1] * values[i] + terms[2])
        if BACKWARD:
            backward = tl.where(i < count, backward + faded * (terms[1] * values[i] + terms[2]), backward)
        faded = tl.where(i < count, faded * terms[0], faded)
    return faded, forward, backward


@triton.jit
def summarise_spans(
    x, decay, input_gain, state_bias, initial, summaries, strides, given, sizes, span_steps,
    FORWARD: tl.constexpr, BACKWARD: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Each span's fade, and the state that leaves it in each direction if none but the initial one enters."""
    span, lane, batch, channel = lanes_of(sizes, LANES)
    terms = input_terms(decay, input_gain, state_bias, given, channel, sizes[2])
    first = at(x, (strides[0][0], strides[0][2]), (batch, channel))
    start = span * span_steps
    length = tl.minimum(span_steps, sizes[1] - start)
    forward = tl.where(span == 0, initial_state(initial, strides[2], batch, channel, False), 0.0)
    entering = initial_state(initial, strides[2], batch, channel, True)
    backward = tl.zeros((LANES,), tl.float32)
    faded = backward + 1.0
    for run in tl.range(length // RUN, num_stages=STAGES):
        values = load_run(first, strides[0][1], start + run * RUN, RUN, RUN)
        faded, forward, backward = summarise_run(
            (faded, forward, backward), values, RUN, terms, FORWARD, BACKWARD
        )
    values = load_run(first, strides[0][1], start + length // RUN * RUN, length % RUN, RUN)
    faded, _, backward = summarise_run(
        (faded, forward, backward), values, length % RUN, terms, False, BACKWARD
    )
    backward += tl.where(start + length == sizes[1], faded * entering, 0.0)
    lanes = sizes[0] * sizes[2]
    summary = summaries + 3 * span.to(tl.int64) * lanes + lane
    tl.store(summary, faded)
    tl.store(summary + lanes, forward)
    tl.store(summary + lanes + lanes, backward)


@triton.jit
def entering_state(summaries, span, spans, lane, lanes, REVERSE: tl.constexpr, RUN: tl.constexpr):
    """From the summaries of the spans that come earlier. All but the first of those are whole."""
    summaries += lane
    stride = 3 * lanes.to(tl.int64)
    fade = tl.load(summaries)
    summaries += lanes
    if REVERSE:
        summaries, stride, span = summaries + lanes + (spans - 1) * stride, -stride, spans - 1 - span
    state = tl.zeros(lane.shape, tl.float32)
    for run in range(tl.cdiv(span, RUN)):
        gains = load_run(summaries, stride, tl.cast(run * RUN, tl.int32), span - run * RUN, RUN)
        for i in tl.static_range(RUN):
            state = tl.where(i < span - run * RUN, fade * state + gains[i], state)
    return state


@triton.jit
def take_run(
    state, step, count, x, gate, backward_runs, out, runs, place, terms, output, strides, given, sizes,
    REVERSE: tl.constexpr, SHARE: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    lane, batch, channel = place
    fade, gain, bias = terms
    values = load_run(
        at(x, (strides[0][0], strides[0][2]), (batch, channel)), strides[0][1], step, count, RUN
    )
    in_runs = (step // RUN).to(tl.int64) * (sizes[0] * sizes[2]) + lane
    if runs is not None:
        tl.store(runs + in_runs, state)
    if gate is not None:
        gates = at(gate, (strides[1][0], strides[1][2]), (batch, channel))
        shares = load_run(gates, strides[1][1], step, count, RUN)
    if backward_runs is not None:
        others = (tl.load(backward_runs + in_runs),)
        for i in tl.static_range(RUN - 1, -1, -1):
            later = others[RUN - 1 - i]
            others += (tl.where(i < count, fade * later + (gain * values[i] + bias), later),)
    if out is not None:
        first = step + (RUN - 1 if REVERSE else 0)
        pointers = out + ((batch.to(tl.int64) * sizes[1] + first) * sizes[2] + channel)
    for turn in tl.static_range(RUN):
        present = (RUN - 1 - turn if REVERSE else turn) < count
        state = tl.where(
            present, fade * state + (gain * values[RUN - 1 - turn if REVERSE else turn] + bias), state
        )
        merged = state
        if backward_runs is not None:
            if SHARE is not None:
                merged = SHARE * (state + others[RUN - turn])
            else:
                share = given[4] if gate is None else shares[turn]
                merged = share * state + (1.0 - share) * others[RUN - turn]
        if out is not None:
            tl.store(pointers, (output * merged).to(out.dtype.element_ty), present)
            pointers += -sizes[2] if REVERSE else sizes[2]
    return state


@triton.jit
def ssm_scan(
    x, decay, input_gain, state_bias, output_gain, gate, initial, summaries, backward_runs, out, runs, final,
    strides, given, sizes, span_steps, REVERSE: tl.constexpr, SHARE: tl.constexpr, RUN: tl.constexpr,
    LANES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """It writes either `out`, or to `runs` the state that enters each run.

    Given a backward walk's, it merges both directions. Each counts for SHARE, or else as the gate says.
    """
    span, lane, batch, channel = lanes_of(sizes, LANES)
    lanes, spans, place = sizes[0] * sizes[2], tl.cdiv(sizes[1], span_steps), (lane, batch, channel)
    terms = input_terms(decay, input_gain, state_bias, given, channel, sizes[2])
    output = coefficient(output_gain, given[3], channel, sizes[2])
    state = initial_state(initial, strides[2], batch, channel, REVERSE)
    if summaries is not None:
        is_first = span == (spans - 1 if REVERSE else 0)
        state = tl.where(is_first, state, entering_state(summaries, span, spans, lane, lanes, REVERSE, RUN))
    start = span * span_steps
    length = tl.minimum(span_steps, sizes[1] - start)
    whole, rest = length // RUN, length % RUN
    for phase in tl.static_range(2):
        if phase == REVERSE:
            for turn in tl.range(whole, num_stages=STAGES):
                state = take_run(
                    state, start + (whole - 1 - turn if REVERSE else turn) * RUN, RUN, x, gate, backward_runs,
                    out, runs, place, terms, output, strides, given, sizes, REVERSE, SHARE, RUN,
                )  # fmt: skip
        elif rest > 0:
            state = take_run(
                state, start + whole * RUN, rest, x, gate, backward_runs,
                out, runs, place, terms, output, strides, given, sizes, REVERSE, SHARE, RUN,
            )  # fmt: skip
    is_last = span == (0 if REVERSE else spans - 1)
    tl.store(final + (lanes if runs is not None else 0) + lane, state, is_last)
