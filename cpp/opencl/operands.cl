// How the OpenCL kernels read and write tensors. All arithmetic is in fp32, and fp16 passes through
// vload_half and vstore_half, so OpenCL C 1.2 is enough and no extension is needed.
//
// PACK is the number of neighbouring elements that a work-item handles as one vector.

#define INLINE static inline __attribute__((always_inline))
#define ALWAYS_UNROLLED _Pragma("unroll")
// A GPU keeps an array in registers only if its loops are unrolled. A CPU would just compile for longer.
#if IS_CPU
#define UNROLLED
#else
#define UNROLLED ALWAYS_UNROLLED
#endif
#define PASTED(a, b) a##b
#define JOINED(a, b) PASTED(a, b)
#define OF_PACK(name) JOINED(name, PACK)

// In the order of TYPES in backends/opencl/operands.py.
enum { ABSENT, FLOAT, HALF, BOOL };

// A tensor as rows of elements. Its rows may lie along four dimensions, listed innermost first.
typedef struct {
  int type;
  int step;  // from one column to the next
  int sizes[3];
  int strides[4];
} Layout;

INLINE int row_start(Layout layout, int row) {
  if (row < layout.sizes[0]) return row * layout.strides[0];
  uint start = 0, rest = row;
  UNROLLED for (int i = 0; i < 3; ++i) {
    start += rest % (uint)layout.sizes[i] * layout.strides[i];
    rest /= (uint)layout.sizes[i];
  }
  return start + rest * layout.strides[3];
}

INLINE float load_one(global const uchar* data, int type, int at) {
  if (type == HALF) return vload_half(at, (global const half*)data);
  return ((global const float*)data)[at];
}

INLINE void store_one(global uchar* data, int type, int at, float value) {
  if (type == HALF) {
    vstore_half(value, at, (global half*)data);
  } else {
    ((global float*)data)[at] = value;
  }
}

#if PACK == 1
typedef float Pack;
typedef int Flags;
#define load_pack load_one
#define store_pack store_one

INLINE Flags load_flags(global const uchar* data, int at) { return data[at]; }
#else
typedef OF_PACK(float) Pack;
typedef OF_PACK(int) Flags;

// Narrow elements travel as whole words, or a compiler may load them one by one.
#if PACK == 4
#define HALF_WORDS uint2
#define FLAG_WORDS uint
#elif PACK == 8
#define HALF_WORDS uint4
#define FLAG_WORDS uint2
#else
#define HALF_WORDS uint8
#define FLAG_WORDS uint4
#endif

// `at` must be a multiple of PACK. These cast the pointer, since vloadn would promise the compiler no
// alignment, and a GPU would then get one instruction for each element.
INLINE Pack load_pack(global const uchar* data, int type, int at) {
  if (type != HALF) return *(global const Pack*)((global const float*)data + at);
  const HALF_WORDS bits = *(global const HALF_WORDS*)((global const ushort*)data + at);
  return OF_PACK(vload_half)(0, (const half*)&bits);
}

INLINE void store_pack(global uchar* data, int type, int at, Pack values) {
  if (type == HALF) {
    OF_PACK(ushort) bits;
    OF_PACK(vstore_half)(values, 0, (half*)&bits);
    *(global HALF_WORDS*)((global ushort*)data + at) = upsample(bits.odd, bits.even);
  } else {
    *(global Pack*)((global float*)data + at) = values;
  }
}

INLINE Flags load_flags(global const uchar* data, int at) {
  return OF_PACK(convert_int)(OF_PACK(as_uchar)(*(global const FLAG_WORDS*)(data + at)));
}
#endif

typedef union {
  Pack all;
  float each[PACK];
} Lanes;

// The offset of a column within its row. A row kernel uses packs only if every row is contiguous.
INLINE int column_offset(Layout layout, int col) { return PACK > 1 ? col : col * layout.step; }
