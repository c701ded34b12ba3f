// Tensor maps: the driver's checks when one is made, and the pieces that a box consists of.
#pragma once

#include <cuda.h>

#include "memory.h"

// The swizzles exchange 16-byte pieces within a span of 32, 64 or 128 bytes, by the address alone.
inline uint32_t swizzled(uint32_t address, uint32_t span) { return address ^ (address >> 3 & (span - 16)); }

struct TensorMap {
  static constexpr uint64_t kMark = 0x70614d726f736e54;
  uint64_t mark, data, sizes[5], strides[5];
  uint16_t box[5], rank, element_bytes, span;  // the span is 16 without a swizzle
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

// Returns the rule that the arguments break, or null.
inline const char* encode(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* data,
                          const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                          const cuuint32_t* steps, CUtensorMapInterleave interleave,
                          CUtensorMapSwizzle swizzle, CUtensorMapFloatOOBfill fill) {
  static const uint16_t kBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  if (uintptr_t(out) % 64 != 0) return "the map must be aligned to 64 bytes";
  if (type > CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ || swizzle > CU_TENSOR_MAP_SWIZZLE_128B)
    return "Hopper lacks this type or swizzle";
  if (rank < 1 || rank > 5) return "the rank must be from 1 to 5";
  if (data == nullptr || uintptr_t(data) % 16 != 0)
    return "the address must be aligned to 16 bytes, and not null";
  if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
    return "the emulator knows neither interleaving nor filling with NaN";
  TensorMap map = {TensorMap::kMark, uint64_t(data),         {}, {}, {}, uint16_t(rank),
                   kBytes[type],     uint16_t(16 << swizzle)};
  for (uint32_t i = 0; i < rank; ++i) {
    if (sizes[i] < 1 || sizes[i] > 1ull << 32) return "each size must be from 1 to 2^32";
    if (i > 0 && (strides[i - 1] % 16 != 0 || strides[i - 1] >= 1ull << 40))
      return "each stride must be a multiple of 16 bytes, below 2^40";
    if (box[i] < 1 || box[i] > 256) return "each side of the box must be from 1 to 256";
    if (steps[i] != 1) return "the emulator knows only element strides of 1";
    map.sizes[i] = sizes[i], map.box[i] = box[i], map.strides[i] = i > 0 ? strides[i - 1] : map.element_bytes;
  }
  const uint32_t row_bytes = box[0] * map.element_bytes;
  if (row_bytes % 16 != 0) return "a row of the box must be a multiple of 16 bytes";
  if (map.span > 16 && row_bytes > map.span) return "a row of the box must not be wider than the swizzle";
  if (map.span > 16 && row_bytes < map.span)
    return "the emulator does not know rows narrower than their swizzle";
  memset(out, 0, sizeof(*out));
  memcpy(out, &map, sizeof(map));
  return nullptr;
}

// `tensor` is an operand such as [map, {x, y}], and `access` is what happens to global memory.
inline std::vector<Piece> pieces_of_box(Warp& w, int lane, const Operand& tensor, uint32_t shared,
                                        Access access) {
  const uint64_t address = address_in(w, lane, tensor);
  check_alignment("tensor map", address, 64);
  TensorMap map;
  memory_at(w, lane, kGeneric, address + 64, 64, kRead);
  memcpy(&map, memory_at(w, lane, kGeneric, address, 64, kRead), sizeof(map));
  if (map.mark != TensorMap::kMark) fault("the tensor map was never encoded");
  if (map.rank + 1u != tensor.registers.size()) fault("the tensor map has rank %d", map.rank);
  check_alignment("shared", shared, 128);
  int64_t corner[5] = {}, rows = 1;
  for (int i = 0; i < map.rank; ++i) {
    corner[i] = int32_t(w[tensor.registers[i + 1]][lane]);
    if (access == kWrite && corner[i] < 0) fault("a box that is stored cannot start at %ld", corner[i]);
    if (i > 0) rows *= map.box[i];
  }
  const int64_t first = corner[0] * map.element_bytes, width = map.sizes[0] * map.element_bytes;
  if (first % 16 != 0)
    fault("misaligned box: it starts %ld bytes into a row, which is no multiple of 16", first);
  // A load faults on a GPU if the map's origin is not mapped, even where the box leaves it out.
  if (access == kRead) global_at(w, map.data, 1, access);
  std::vector<Piece> pieces;
  for (int64_t row = 0; row < rows; ++row) {
    uint64_t start = map.data;
    bool is_inside = true;
    for (int64_t i = 1, rest = row; i < map.rank; rest /= map.box[i++]) {
      const uint64_t at = corner[i] + rest % map.box[i];
      is_inside &= at < map.sizes[i];
      start += at * map.strides[i];
    }
    for (int64_t at = first; at < first + map.box[0] * map.element_bytes; at += 16, shared += 16) {
      const uint8_t inside = !is_inside || at < 0 || at >= width ? 0 : width - at < 16 ? width - at : 16;
      pieces.push_back({inside ? global_at(w, start + at, inside, access) : nullptr,
                        swizzled(shared, map.span), 16, inside});
    }
  }
  return pieces;
}
