"""The scan state = decay * state + input over [batch, step, channel].

A chunk is SEGMENTS runs of RUN steps. A thread scans its run by itself, so only the runs' totals cross
threads. Given enough channels, a program walks through all chunks and x is read once. Otherwise, and for both
directions at once, every chunk is summarised, the summaries are scanned, and x is read again.

REVERSED has a flag for each direction. States are [direction, batch, chunk, channel], in fp32.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.coefficients import coefficient
from fused_vendor.triton_kernels.tiles import at


@triton.jit
def compose(fade, gain, _, __, later_fade, later_gain, fade_to_last, gain_to_last):
    """A stretch maps a state to fade * state + gain. The second pair leaves its last segment out."""
    whole = fade * later_fade, later_fade * gain + later_gain
    return whole[0], whole[1], fade * fade_to_last, fade_to_last * gain + gain_to_last


@triton.jit
def scan_segments(fades, gains, state, REVERSE: tl.constexpr):
    """The state that enters each segment, the one that leaves the last, and the fade of all."""
    zeros = tl.zeros(gains.shape, tl.float32)
    fades, gains, fades_before, gains_before = tl.associative_scan(
        (fades, gains, zeros + 1.0, zeros), 0, compose, reverse=REVERSE
    )
    is_last = tl.arange(0, gains.shape[0])[:, None] == (0 if REVERSE else gains.shape[0] - 1)
    last = tl.sum(tl.where(is_last, fades * state + gains, 0.0), 0, keep_dims=True)
    return fades_before * state + gains_before, last, tl.sum(tl.where(is_last, fades, 0.0), 0, keep_dims=True)


@triton.jit
def load_inputs(x, strides, batch, steps, channel, sizes, gain, bias, RUN: tl.constexpr):
    inputs = ()
    for i in tl.static_range(RUN):
        inside = (steps + i < sizes[1]) & (channel < sizes[2])
        values = tl.load(at(x, strides, (batch, steps + i, channel)), inside, 0.0)
        inputs += (gain * values.to(tl.float32) + bias,)
    return inputs


@triton.jit
def scan_chunk(inputs, steps, length, decay, state, REVERSE: tl.constexpr):
    """The state at each step, the one that leaves the chunk, and the chunk's fade."""
    RUN: tl.constexpr = len(inputs)
    gains = tl.zeros(inputs[0].shape, tl.float32)
    fades = gains + 1.0
    for i in tl.static_range(RUN):
        present = steps + (RUN - 1 - i if REVERSE else i) < length
        gains = tl.where(present, decay * gains + inputs[RUN - 1 - i if REVERSE else i], gains)
        fades = tl.where(present, decay * fades, fades)
    running, last, fade = scan_segments(fades, gains, state, REVERSE)
    states = ()
    for i in tl.static_range(RUN):
        if REVERSE:
            running = tl.where(steps + (RUN - 1 - i) < length, decay * running + inputs[RUN - 1 - i], running)
            states = (running,) + states  # noqa: RUF005
        else:
            running = decay * running + inputs[i]
            states += (running,)
    return states, last, fade


@triton.jit
def place_of(program, sizes, spans, COLS: tl.constexpr):
    """A program's batch, span of chunks and row of channels."""
    blocks = tl.cdiv(sizes[2], COLS)
    channel = program % blocks * COLS + tl.arange(0, COLS)[None, :]
    return program // blocks // spans, program // blocks % spans, channel


@triton.jit
def input_terms(decay, input_gain, state_bias, given, channel, channels):
    fade = coefficient(decay, given[0], channel, channels)
    gain = (1.0 - fade) * coefficient(input_gain, given[1], channel, channels)
    return fade, gain, (1.0 - fade) * coefficient(state_bias, given[2], channel, channels)


@triton.jit
def in_states(states, direction, batch, chunk, channel, sizes, chunks):
    return states + ((direction * sizes[0] + batch).to(tl.int64) * chunks + chunk) * sizes[2] + channel


@triton.jit
def load_state(states, strides, direction, batch, chunk, channel, channels):
    state = tl.zeros(channel.shape, tl.float32)
    if states is not None:
        indices = (tl.cast(direction, tl.int32), batch, tl.cast(chunk, tl.int32), channel)
        state = tl.load(at(states, strides, indices), channel < channels, 0.0).to(tl.float32)
    return state


@triton.jit
def summarise_chunks(
    x, decay, input_gain, state_bias, fades, gains, strides, given, sizes, spans,
    REVERSED: tl.constexpr, SEGMENTS: tl.constexpr, RUN: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    batch, chunk, channel = place_of(tl.program_id(0), sizes, spans, COLS)
    fade, gain, bias = input_terms(decay, input_gain, state_bias, given, channel, sizes[2])
    steps = (chunk * SEGMENTS + tl.arange(0, SEGMENTS)[:, None]) * RUN
    inputs = load_inputs(x, strides[0], batch, steps, channel, sizes, gain, bias, RUN)
    for side in tl.static_range(len(REVERSED)):
        summary = scan_chunk(inputs, steps, sizes[1], fade, 0.0, REVERSED[side])
        tl.store(in_states(gains, side, batch, chunk, channel, sizes, spans), summary[1], channel < sizes[2])
        if side == 0:
            tl.store(in_states(fades, 0, batch, chunk, channel, sizes, spans), summary[2], channel < sizes[2])


@triton.jit
def scan_summaries(
    initial, fades, gains, entries, final, strides, sizes, spans,
    REVERSED: tl.constexpr, SEGMENTS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    batch, side, channel = place_of(tl.program_id(0), sizes, len(REVERSED), COLS)
    state = load_state(initial, strides, side, batch, 0, channel, sizes[2])
    for start in range(0, spans, SEGMENTS):
        turn = start + tl.arange(0, SEGMENTS)[:, None]
        inside = (turn < spans) & (channel < sizes[2])
        chunk = tl.where((side == 1) | REVERSED[0], spans - 1 - turn, turn)
        fade = tl.load(in_states(fades, 0, batch, chunk, channel, sizes, spans), inside, 1.0)
        gain = tl.load(in_states(gains, side, batch, chunk, channel, sizes, spans), inside, 0.0)
        entering, state, _ = scan_segments(fade, gain, state, False)
        tl.store(in_states(entries, side, batch, chunk, channel, sizes, spans), entering, inside)
    tl.store(in_states(final, side, batch, 0, channel, sizes, 1), state, channel < sizes[2])


@triton.jit
def ssm_scan(
    x, decay, input_gain, state_bias, output_gain, gate, entries, out, final, strides, given, sizes, spans,
    chunks_per_span, REVERSED: tl.constexpr, SHARE: tl.constexpr, SEGMENTS: tl.constexpr, RUN: tl.constexpr,
    COLS: tl.constexpr,
):  # fmt: skip
    """With two directions a span is one chunk. Each counts for SHARE, or else as the gate says."""
    batch, span, channel = place_of(tl.program_id(0), sizes, spans, COLS)
    fade, gain, bias = input_terms(decay, input_gain, state_bias, given, channel, sizes[2])
    output = coefficient(output_gain, given[3], channel, sizes[2])
    state = load_state(entries, strides[2], 0, batch, span, channel, sizes[2])
    if len(REVERSED) == 2:
        other_state = load_state(entries, strides[2], 1, batch, span, channel, sizes[2])
    for turn in range(chunks_per_span):
        chunk = span * chunks_per_span + (chunks_per_span - 1 - turn if REVERSED[0] else turn)
        steps = (chunk * SEGMENTS + tl.arange(0, SEGMENTS)[:, None]) * RUN
        inputs = load_inputs(x, strides[0], batch, steps, channel, sizes, gain, bias, RUN)
        states, state, _ = scan_chunk(inputs, steps, sizes[1], fade, state, REVERSED[0])
        if len(REVERSED) == 2:
            others, other_state, _ = scan_chunk(inputs, steps, sizes[1], fade, other_state, True)
        for i in tl.static_range(RUN):
            inside = (steps + i < sizes[1]) & (channel < sizes[2])
            merged = states[i]
            if len(REVERSED) == 2:
                if SHARE is not None:
                    merged = SHARE * (merged + others[i])
                elif gate is None:
                    merged = given[4] * merged + (1.0 - given[4]) * others[i]
                else:
                    g = tl.load(at(gate, strides[1], (batch, steps + i, channel)), inside).to(tl.float32)
                    merged = g * merged + (1.0 - g) * others[i]
            pointers = out + (batch.to(tl.int64) * sizes[1] + steps + i) * sizes[2] + channel
            tl.store(pointers, (output * merged).to(out.dtype.element_ty), inside)
    if final is not None:
        tl.store(in_states(final, 0, batch, 0, channel, sizes, 1), state, channel < sizes[2])
        if len(REVERSED) == 2:
            tl.store(in_states(final, 1, batch, 0, channel, sizes, 1), other_state, channel < sizes[2])
