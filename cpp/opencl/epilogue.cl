// What follows a product: out = residual + scale * activation(sums + bias), rounded once.

#define EPILOGUE_PARAMETERS                                                                       \
  global const uchar *bias, Layout bias_layout, global const uchar *scale, Layout scale_layout,   \
      global const uchar *residual, Layout residual_layout, global uchar *out, Layout out_layout, \
      int activation
#define EPILOGUE_ARGUMENTS \
  bias, bias_layout, scale, scale_layout, residual, residual_layout, out, out_layout, activation

INLINE bool is_whole_pack(Layout layout, int at, int count) {
  return PACK == 1 || (layout.step == 1 && count >= PACK && at % PACK == 0);
}

// Lanes beyond `count` repeat the last column.
INLINE Pack load_columns(global const uchar* data, Layout layout, int row, int col, int count) {
  const int at = row_start(layout, row) + col * layout.step;
  if (is_whole_pack(layout, at, count)) return load_pack(data, layout.type, at);
  Lanes lanes;
  for (int i = 0; i < PACK; ++i) {
    lanes.each[i] = load_one(data, layout.type, at + min(i, count - 1) * layout.step);
  }
  return lanes.all;
}

// Finishes the sums of one row from `col` on. The row has `count` columns left, which is at least 1.
INLINE void finish(Pack sums, int row, int col, int count, EPILOGUE_PARAMETERS) {
  if (bias_layout.type != ABSENT) sums += load_columns(bias, bias_layout, row, col, count);
  sums = activate(sums, activation);
  if (scale_layout.type != ABSENT) sums *= load_columns(scale, scale_layout, row, col, count);
  if (residual_layout.type != ABSENT) sums += load_columns(residual, residual_layout, row, col, count);

  const int at = row_start(out_layout, row) + col * out_layout.step;
  if (is_whole_pack(out_layout, at, count)) {
    store_pack(out, out_layout.type, at, sums);
    return;
  }
  const Lanes lanes = {sums};
  for (int i = 0; i < PACK; ++i) {
    if (i < count) store_one(out, out_layout.type, at + i * out_layout.step, lanes.each[i]);
  }
}
