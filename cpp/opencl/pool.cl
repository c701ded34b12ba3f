// Max and average pooling, with one work-item for each result.

#include "opencl/operands.cl"

#include "opencl/windows.cl"

// How many of an undilated window's taps along dimension `d` lie in the image, or in a border around it.
INLINE int taps_within(Windows windows, int d, int start, bool with_padding) {
  const int border = with_padding ? windows.padding[d] : 0;
  return min(start + windows.taps[d], windows.sizes[d] + border) - max(start, -border);
}

// A divisor of 0 stands for the number of taps.
kernel void pool(global const uchar* restrict x, Layout x_layout, global uchar* restrict out,
                 Layout out_layout, Windows windows, int count, int is_channels_last, int takes_max,
                 int counts_padding, float divisor) {
  const int index = get_global_id(0);
  if (index >= count) return;
  const int2 element = element_at(windows, index, windows.channels, is_channels_last);
  Corner corner = corner_of(windows, element.x);
  corner.image_start += element.y * windows.channel_stride;

  float result = takes_max ? -INFINITY : 0.0f;
  for (int down = 0; down < windows.taps[0]; ++down) {
    for (int across = 0; across < windows.taps[1]; ++across) {
      const int at = tap_offset(windows, corner, down, across);
      if (at < 0) continue;
      const float value = load_one(x, x_layout.type, at);
      if (!takes_max) {
        result += value;
      } else if (value > result || isnan(value)) {
        result = value;
      }
    }
  }
  if (!takes_max) {
    const float taps = (float)taps_within(windows, 0, corner.y, counts_padding) *
                       taps_within(windows, 1, corner.x, counts_padding);
    result /= divisor != 0.0f ? divisor : taps;
  }
  store_one(out, out_layout.type, index, result);
}
