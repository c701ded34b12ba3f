// LayerNorm with an activation. Squares are always taken about a mean, so a large mean costs no accuracy.

#include "opencl/operands.cl"

#include "opencl/activations.cl"
#include "opencl/rows.cl"

typedef struct {
  float count, mean, squares;
} Moments;

INLINE void load_chunk(Pack* values, global const uchar* x, Layout layout, int row_at, int start, int width) {
  UNROLLED for (int i = 0; i < PACKS; ++i) {
    values[i] = load_pack(x, X_TYPE, row_at + clamped_offset(layout, column_of(start, i), width));
  }
}

// From the sums of the gaps to a rough mean, and of their squares. That takes out the rough mean's rounding,
// which would show in a row that hardly varies.
INLINE Moments refined(float count, float rough_mean, float gaps, float squares) {
  const float shift = gaps / fmax(count, 1.0f);
  const Moments moments = {count, rough_mean + shift, fdim(squares, shift * gaps)};
  return moments;
}

INLINE Moments chunk_moments(const Pack* values, int start, int width) {
  Pack sums = 0.0f, gaps = 0.0f, squares = 0.0f;
  float count = 0.0f;
  UNROLLED for (int i = 0; i < PACKS; ++i) {
    if (column_of(start, i) < width) {
      sums += values[i];
      count += PACK;
    }
  }
  const float mean = over_lanes(sums, false) / fmax(count, 1.0f);
  UNROLLED for (int i = 0; i < PACKS; ++i) {
    if (column_of(start, i) < width) {
      const Pack gap = values[i] - mean;
      gaps += gap;
      squares += gap * gap;
    }
  }
  return refined(count, mean, over_lanes(gaps, false), over_lanes(squares, false));
}

INLINE Moments merged(Moments a, Moments b) {
  const float gap = b.mean - a.mean, shift = gap * (b.count / (a.count + b.count));
  const Moments both = {a.count + b.count, a.mean + shift, a.squares + b.squares + a.count * shift * gap};
  return both;
}

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void layer_norm(
    global const uchar* restrict x, Layout x_layout, global const uchar* restrict weight,
    Layout weight_layout, global const uchar* restrict bias, Layout bias_layout, global uchar* restrict out,
    Layout out_layout, int rows, int width, float eps, int activation) {
  local Exchange exchanges[2];
  const int row = team_row(), row_at = row_start(x_layout, min(row, rows - 1));
  Pack values[PACKS];
  Moments own = {0.0f, 0.0f, 0.0f};
  for (int start = 0; start < width; start += CHUNK) {
    load_chunk(values, x, x_layout, row_at, start, width);
    const Moments chunk = chunk_moments(values, start, width);
    if (chunk.count > 0.0f) own = start == 0 ? chunk : merged(own, chunk);
  }

  const float rough_mean = over_team((float2)(own.count * own.mean, 0.0f), exchanges, false).x / width;
  const float gap = own.mean - rough_mean, gaps = own.count * gap;
  const float2 sums = over_team((float2)(gaps, own.squares + gaps * gap), exchanges + 1, false);
  const Moments whole = refined(width, rough_mean, sums.x, sums.y);
  const float inverse_deviation = rsqrt(whole.squares / width + eps);

  for (int start = row < rows ? last_chunk_start(width) : -1; start >= 0; start -= CHUNK) {
    if (start + CHUNK < width) load_chunk(values, x, x_layout, row_at, start, width);
    UNROLLED for (int i = 0; i < PACKS; ++i) {
      const int col = column_of(start, i);
      if (col >= width) continue;
      Pack result = (values[i] - whole.mean) * inverse_deviation;
      if (WEIGHT_TYPE != ABSENT) result *= load_pack(weight, WEIGHT_TYPE, column_offset(weight_layout, col));
      if (BIAS_TYPE != ABSENT) result += load_pack(bias, BIAS_TYPE, column_offset(bias_layout, col));
      store_pack(out, X_TYPE, row * width + col, activate(result, activation));
    }
  }
}
