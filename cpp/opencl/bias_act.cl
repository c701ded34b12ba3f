// activation(x + bias) + residual. A work-item loads all of its PACKS packs before it computes any.

#include "opencl/operands.cl"

#include "opencl/activations.cl"

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void bias_act(
    global const uchar* restrict x, Layout x_layout, global const uchar* restrict bias, Layout bias_layout,
    global const uchar* restrict residual, Layout residual_layout, global uchar* restrict out,
    Layout out_layout, int rows, int width, int activation) {
  const int first = (get_group_id(0) * ITEMS * PACKS + get_local_id(0)) * PACK, count = rows * width;
  Pack values[PACKS], addends[PACKS];
  int cols[PACKS];
  UNROLLED for (int i = 0; i < PACKS; ++i) {
    // Past the end it reads the last pack again, since a branch would keep the loads from overlapping.
    const uint index = min(first + i * ITEMS * PACK, count - PACK), row = index / width;
    cols[i] = index - row * width;
    values[i] = load_pack(x, X_TYPE, row_start(x_layout, row) + column_offset(x_layout, cols[i]));
    if (OTHER_TYPE != ABSENT) {
      const int at = row_start(residual_layout, row) + column_offset(residual_layout, cols[i]);
      addends[i] = load_pack(residual, OTHER_TYPE, at);
    }
  }
  UNROLLED for (int i = 0; i < PACKS; ++i) {
    Pack result = values[i];
    if (BIAS_TYPE != ABSENT) result += load_pack(bias, BIAS_TYPE, column_offset(bias_layout, cols[i]));
    result = activate(result, activation);
    if (OTHER_TYPE != ABSENT) result += addends[i];
    const int index = first + i * ITEMS * PACK;
    if (index < count) store_pack(out, OTHER_TYPE == ABSENT ? X_TYPE : OTHER_TYPE, index, result);
  }
}
