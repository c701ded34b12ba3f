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
    """This program's span, its lanes, and their batch and channel. Spare lanes repeat others, unstored."""
    lanes = sizes[0] * sizes[2]
    blocks = tl.cdiv(lanes, LANES)
    lane = tl.program_id(0) % blocks * LANES + tl.arange(0, LANES)
    return tl.program_id(0) // blocks, lane, lane // sizes[2] % sizes[0], lane % sizes[2]


@triton.jit
def input_terms(decay, input_gain, state_bias, given, channel, channels):
    fade = coefficient(decay, given[0], channel, channels)
    gain = (1.0 - fade) * coefficient(input_gain, given[1], channel, channels)
    return fade, gain, (1.0 - fade) * coefficient(state_bias, given[2], channel, channels)


@triton.jit
def load_run(first, stride, start, end, RUN: tl.constexpr):
    first += start.to(tl.int64) * stride
    values = ()
    for i in tl.static_range(RUN):
        values += (tl.load(first + i * stride, i < end - start, 0.0).to(tl.float32),)
    return values


@triton.jit
def initial_state(initial, strides, batch, channel, REVERSE: tl.constexpr):
    state = tl.zeros(channel.shape, tl.float32)
    if initial is not None:
        state = tl.load(at(initial + REVERSE * strides[2], strides, (batch, channel))).to(tl.float32)
    return state


@triton.jit
def summarise_spans(
    x, decay, input_gain, state_bias, initial, summaries, strides, given, sizes, span_steps,
    FORWARD: tl.constexpr, BACKWARD: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Each span's fade, and the state that leaves it in each direction if none but the initial one enters."""
    span, lane, batch, channel = lanes_of(sizes, LANES)
    fade, gain, bias = input_terms(decay, input_gain, state_bias, given, channel, sizes[2])
    first = at(x, (strides[0][0], strides[0][2]), (batch, channel))
    start = span * span_steps
    end = start + tl.minimum(span_steps, sizes[1] - start)
    forward = tl.where(span == 0, initial_state(initial, strides[2], batch, channel, 0), 0.0)
    backward = tl.zeros((LANES,), tl.float32)
    faded = backward + 1.0
    for run in tl.range(tl.cdiv(end - start, RUN), num_stages=STAGES):
        step = start + run * RUN
        values = load_run(first, strides[0][1], step, end, RUN)
        for i in tl.static_range(RUN):
            present = i < end - step
            if FORWARD:  # no span follows a short one, so its steps beyond the end do no harm
                forward = fade * forward + (gain * values[i] + bias)
            if BACKWARD:
                backward += tl.where(present, faded * (gain * values[i] + bias), 0.0)
            faded = tl.where(present, faded * fade, faded)
    backward += tl.where(end == sizes[1], faded * initial_state(initial, strides[2], batch, channel, 1), 0.0)
    lanes = sizes[0] * sizes[2]
    summary = summaries + 3 * span.to(tl.int64) * lanes + lane
    tl.store(summary, faded, lane < lanes)
    tl.store(summary + lanes, forward, lane < lanes)
    tl.store(summary + lanes + lanes, backward, lane < lanes)


@triton.jit
def entering_state(summaries, span, spans, lane, lanes, REVERSE: tl.constexpr, RUN: tl.constexpr):
    """From the summaries of the spans that come earlier. All but the first of those are whole."""
    summaries += lane % lanes
    stride = 3 * lanes.to(tl.int64)
    fade = tl.load(summaries)
    summaries += (1 + REVERSE) * lanes.to(tl.int64)
    if REVERSE:
        summaries, stride, span = summaries + (spans - 1) * stride, -stride, spans - 1 - span
    state = tl.zeros(lane.shape, tl.float32)
    for run in range(tl.cdiv(span, RUN)):
        gains = load_run(summaries, stride, tl.cast(run * RUN, tl.int32), span, RUN)
        for i in tl.static_range(RUN):
            state = tl.where(i < span - run * RUN, fade * state + gains[i], state)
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
    lanes, spans = sizes[0] * sizes[2], tl.cdiv(sizes[1], span_steps)
    fade, gain, bias = input_terms(decay, input_gain, state_bias, given, channel, sizes[2])
    output = coefficient(output_gain, given[3], channel, sizes[2])
    state = initial_state(initial, strides[2], batch, channel, REVERSE)
    if summaries is not None:
        is_first = span == (spans - 1 if REVERSE else 0)
        state = tl.where(is_first, state, entering_state(summaries, span, spans, lane, lanes, REVERSE, RUN))
    first = at(x, (strides[0][0], strides[0][2]), (batch, channel))
    start = span * span_steps
    end = start + tl.minimum(span_steps, sizes[1] - start)
    count = tl.cdiv(end - start, RUN)
    for turn in tl.range(count, num_stages=STAGES):
        step = start + (count - 1 - turn if REVERSE else turn) * RUN
        values = load_run(first, strides[0][1], step, end, RUN)
        in_runs = (step // RUN).to(tl.int64) * lanes + lane
        if runs is not None:
            tl.store(runs + in_runs, state, lane < lanes)
        if gate is not None:
            gates = at(gate, (strides[1][0], strides[1][2]), (batch, channel))
            shares = load_run(gates, strides[1][1], step, end, RUN)
        if backward_runs is not None:
            others = (tl.load(backward_runs + in_runs, lane < lanes),)
            for i in tl.static_range(RUN - 1, -1, -1):
                later = others[RUN - 1 - i]
                others += (tl.where(i < end - step, fade * later + (gain * values[i] + bias), later),)
        for turned in tl.static_range(RUN):
            present = (RUN - 1 - turned if REVERSE else turned) < end - step
            value = values[RUN - 1 - turned if REVERSE else turned]
            state = tl.where(present, fade * state + (gain * value + bias), state)
            merged = state
            if backward_runs is not None:
                if SHARE is not None:
                    merged = SHARE * (state + others[RUN - turned])
                else:
                    share = given[4] if gate is None else shares[turned]
                    merged = share * state + (1.0 - share) * others[RUN - turned]
            if out is not None:
                pointers = out + ((batch.to(tl.int64) * sizes[1] + step) * sizes[2] + channel)
                pointers += (RUN - 1 - turned if REVERSE else turned) * sizes[2].to(tl.int64)
                tl.store(pointers, (output * merged).to(out.dtype.element_ty), present & (lane < lanes))
    is_last = span == (0 if REVERSE else spans - 1)
    tl.store(final + (lanes if runs is not None else 0) + lane, state, is_last & (lane < lanes))
