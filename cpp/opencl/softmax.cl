// Masked softmax and log-softmax. Each work-item keeps a running maximum, and a sum relative to it.

#include "opencl/operands.cl"

#include "opencl/rows.cl"

// A logit must have the same bits wherever it is used, or the largest could exceed the maximum.
#pragma OPENCL FP_CONTRACT OFF

typedef struct {
  global const uchar *x, *mask;
  Layout x_layout, mask_layout;
  int x_at, mask_at, width;
  float scale;
} Row;

// Whatever is masked, or lies past the row's end, is -inf.
INLINE void load_logits(Pack* logits, const Row* row, int start) {
  UNROLLED for (int i = 0; i < PACKS; ++i) {
    const int col = column_of(start, i);
    const int mask_at = row->mask_at + clamped_offset(row->mask_layout, col, row->width);
    Pack values = load_pack(row->x, X_TYPE, row->x_at + clamped_offset(row->x_layout, col, row->width));
    values *= row->scale;
    if (OTHER_TYPE == BOOL) {
      values = load_flags(row->mask, mask_at) != 0 ? values : (Pack)(-INFINITY);
    } else if (OTHER_TYPE != ABSENT) {
      values += load_pack(row->mask, OTHER_TYPE, mask_at);
    }
    logits[i] = col < row->width ? values : (Pack)(-INFINITY);
  }
}

// Subtracting a maximum of -inf would give NaN.
INLINE float shift_for(float peak) { return peak == -INFINITY ? 0.0f : peak; }

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void softmax(
    global const uchar* restrict x, Layout x_layout, global const uchar* restrict mask, Layout mask_layout,
    global uchar* restrict out, Layout out_layout, int rows, int width, float scale, int takes_log) {
  local Exchange exchanges[2];
  const int index = team_row(), read = min(index, rows - 1);
  const Row row = {
      x, mask, x_layout, mask_layout, row_start(x_layout, read), row_start(mask_layout, read), width, scale};
  Pack logits[PACKS];
  float peak = -INFINITY, sum = 0.0f;
  for (int start = 0; start < width; start += CHUNK) {
    load_logits(logits, &row, start);
    Pack peaks = peak, sums = 0.0f;
    UNROLLED for (int i = 0; i < PACKS; ++i) peaks = fmax(peaks, logits[i]);
    const float new_peak = over_lanes(peaks, true), shift = shift_for(new_peak);
    UNROLLED for (int i = 0; i < PACKS; ++i) sums += exp(logits[i] - shift);
    sum = sum * exp(peak - shift) + over_lanes(sums, false);
    peak = new_peak;
  }

  const float shift = shift_for(over_team((float2)(peak, 0.0f), exchanges, true).x);
  const float total = over_team((float2)(sum * exp(peak - shift), 0.0f), exchanges + 1, false).x;
  const float norm = takes_log ? log(total) : 1.0f / total;

  for (int start = index < rows ? last_chunk_start(width) : -1; start >= 0; start -= CHUNK) {
    if (start + CHUNK < width) load_logits(logits, &row, start);
    UNROLLED for (int i = 0; i < PACKS; ++i) {
      const int col = column_of(start, i);
      if (col >= width) continue;
      Pack result = logits[i] - shift;
      if (takes_log) {
        result -= norm;
      } else {
        result = logits[i] == -INFINITY ? (Pack)0.0f : exp(result) * norm;
      }
      store_pack(out, X_TYPE, index * width + col, result);
    }
  }
}
