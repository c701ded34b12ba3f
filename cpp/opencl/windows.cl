// The geometry of a window that slides over images, for convolutions and pools. Each pair is (y, x).

typedef struct {
  int image_stride, channel_stride, strides[2];  // of the input
  int channels;                                  // in one group
  int sizes[2], out_sizes[2], taps[2], steps[2], padding[2], dilation[2];
} Windows;

// Where one window starts. Its corner may lie in the padding.
typedef struct {
  int image_start, y, x;
} Corner;

// Positions count through the images, and through each one's result row by row.
INLINE Corner corner_of(Windows windows, int position) {
  const int line = position / windows.out_sizes[1];
  const Corner corner = {line / windows.out_sizes[0] * windows.image_stride,
                         line % windows.out_sizes[0] * windows.steps[0] - windows.padding[0],
                         position % windows.out_sizes[1] * windows.steps[1] - windows.padding[1]};
  return corner;
}

// The offset of a tap's first channel, or -1 if it lies in the padding.
INLINE int tap_offset(Windows windows, Corner corner, int down, int across) {
  const uint y = corner.y + down * windows.dilation[0], x = corner.x + across * windows.dilation[1];
  const bool is_inside = y < (uint)windows.sizes[0] && x < (uint)windows.sizes[1];
  return is_inside ? (int)(corner.image_start + y * windows.strides[0] + x * windows.strides[1]) : -1;
}

// The (position, channel) of the result's element at `index` in memory, so that neighbours write together.
INLINE int2 element_at(Windows windows, int index, int channels, bool is_channels_last) {
  if (is_channels_last) return (int2)(index / channels, index % channels);
  const int area = windows.out_sizes[0] * windows.out_sizes[1], plane = index / area;
  return (int2)(plane / channels * area + index % area, plane % channels);
}
