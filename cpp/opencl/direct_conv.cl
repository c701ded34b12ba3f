// A convolution with one work-item for each result. It serves groups that are too thin to fill a tile, as
// depthwise ones are. The weight is dense, as [filters, taps, channels].

#include "opencl/operands.cl"

#include "opencl/activations.cl"
#include "opencl/epilogue.cl"
#include "opencl/windows.cl"

kernel void direct_conv(global const uchar* restrict x, Layout x_layout, global const uchar* restrict weight,
                        Layout weight_layout, EPILOGUE_PARAMETERS, Windows windows, int positions,
                        int filters, int groups, int is_channels_last) {
  const int index = get_global_id(0);
  if (index >= positions * filters * groups) return;
  const int2 element = element_at(windows, index, filters * groups, is_channels_last);
  const int group = element.y / filters;
  Corner corner = corner_of(windows, element.x);
  corner.image_start += group * windows.channels * windows.channel_stride;

  float sum = 0.0f;
  int weight_at = element.y * windows.taps[0] * windows.taps[1] * windows.channels;
  for (int down = 0; down < windows.taps[0]; ++down) {
    for (int across = 0; across < windows.taps[1]; ++across) {
      const int at = tap_offset(windows, corner, down, across);
      for (int channel = 0; channel < windows.channels; ++channel) {
        const float value = at < 0 ? 0.0f : load_one(x, x_layout.type, at + channel * windows.channel_stride);
        sum += value * load_one(weight, weight_layout.type, weight_at++);
      }
    }
  }
  finish(sum, group * positions + element.x, element.y % filters, 1, EPILOGUE_ARGUMENTS);
}
