// The simulator's innermost loops: those that numpy can only do in many passes. loops.py builds and calls
// them.
//
// Every parameter is a pointer or an int64_t. A register is [waves, 64] words.

#include <stdint.h>
#include <string.h>

enum { LANES = 64, CACHE_LINE = 128, BLOCK = 32, BLOCKS = 4, SIDE = 16 };

// Repeats a statement for the usual widths, in which `width` is then a constant and a copy one instruction.
#define AT_CONSTANT_WIDTH(any_width, statement) \
  switch (any_width) {                          \
    case 4: {                                   \
      const int64_t width = 4;                  \
      statement;                                \
      break;                                    \
    }                                           \
    case 8: {                                   \
      const int64_t width = 8;                  \
      statement;                                \
      break;                                    \
    }                                           \
    case 16: {                                  \
      const int64_t width = 16;                 \
      statement;                                \
      break;                                    \
    }                                           \
    default: {                                  \
      const int64_t width = any_width;          \
      statement;                                \
    }                                           \
  }

// Copies an item from each address, and flags the cache lines read. Returns 0 if one lies outside the memory.
int64_t gather(uint8_t* restrict items, const int64_t* restrict addresses, int64_t count, int64_t item_bytes,
               const uint8_t* restrict memory, int64_t base, int64_t size, uint8_t* restrict lines_read) {
  AT_CONSTANT_WIDTH(
      item_bytes, for (int64_t lane = 0; lane < count; lane++) {
        const int64_t offset = addresses[lane] - base;
        if (offset < 0 || offset > size - width) return 0;
        memcpy(items + lane * width, memory + offset, width);
        if (lines_read)
          lines_read[(uint64_t)offset / CACHE_LINE] =
              lines_read[(uint64_t)(offset + width - 1) / CACHE_LINE] = 1;
      });
  return 1;
}

// The caller has checked the offsets.
int64_t scatter(uint8_t* restrict memory, const int64_t* restrict offsets, int64_t count, int64_t item_bytes,
                const uint8_t* restrict items) {
  AT_CONSTANT_WIDTH(item_bytes, for (int64_t lane = 0; lane < count; lane++)
                                    memcpy(memory + offsets[lane], items + lane * width, width));
  return 1;
}

// Each wave has `lanes[wave]` of the offsets. Those bytes of `owners` take its mark, unless that is negative.
int64_t mark(uint8_t* restrict owners, const int64_t* restrict offsets, const int64_t* restrict lanes,
             const int64_t* restrict marks, int64_t waves, int64_t item_bytes) {
  AT_CONSTANT_WIDTH(
      item_bytes,
      for (int64_t wave = 0; wave < waves;
           offsets += lanes[wave++]) for (int64_t lane = 0; lane < lanes[wave] && marks[wave] >= 0; lane++)
          memset(owners + offsets[lane], marks[wave], width));
  return 1;
}

// Whether a wave uses any byte that has a mark, other than its own.
int64_t meets_other_mark(const uint8_t* owners, const int64_t* offsets, const int64_t* lanes,
                         const int64_t* marks, int64_t waves, int64_t item_bytes) {
  AT_CONSTANT_WIDTH(
      item_bytes, for (int64_t wave = 0; wave < waves; offsets += lanes[wave++]) {
        uint8_t own[16];
        memset(own, marks[wave], sizeof own);
        for (int64_t lane = 0; lane < lanes[wave]; lane++) {
          const uint8_t* found = owners + offsets[lane];
          if (memcmp(found, own, width) && memcmp(found, (const uint8_t[16]){0}, width))
            for (int64_t byte = 0; byte < width; byte++)
              if (found[byte] && found[byte] != own[0]) return 1;
        }
      });
  return 0;
}

// Half of a row of a 16 x 16 tile, and a quarter. Left to themselves, compilers vectorise these loops badly.
typedef uint32_t Words __attribute__((vector_size(32), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(32)));
typedef float Floats __attribute__((vector_size(32)));
typedef float FourFloats __attribute__((vector_size(16), aligned(4)));
typedef double Doubles __attribute__((vector_size(32)));

static inline Doubles widen(const float* four) { return (Doubles){four[0], four[1], four[2], four[3]}; }

// One block of each of 16 lanes, from the four registers that hold it, as [32][16] values times two.
static inline void decode_fp4(Floats values[BLOCK][2], const uint32_t* registers, int64_t register_stride) {
  for (int k = 0; k < BLOCK; k += 8, registers += register_stride)
    for (int half = 0; half < 2; half++) {
      Words codes = ((const Words*)registers)[half];
      for (int at = k; at < k + 8; at++, codes >>= 4) {
        const Words sizes = 0xC8643210u >> ((codes & 7) << 2) & 15;  // 0, 1, 2, 3, 4, 6, 8, 12
        values[at][half] =
            (Floats)((Words) __builtin_convertvector((Integers)sizes, Floats) | codes >> 3 << 31);
      }
    }
}

// The products of two such blocks. They are small integers, so fp32 is exact.
static inline void multiply_blocks(Floats sums[SIDE][2], const float* left, const Floats right[BLOCK][2]) {
  for (int row = 0; row < SIDE; row += 4) {
    Floats partial[4][2] = {0};
    for (int k = 0; k < BLOCK; k++)
      for (int at = 0; at < 4; at++) {
        partial[at][0] += left[k * SIDE + row + at] * right[k][0];
        partial[at][1] += left[k * SIDE + row + at] * right[k][1];
      }
    for (int at = 0; at < 4; at++) sums[row + at][0] = partial[at][0], sums[row + at][1] = partial[at][1];
  }
}

// v_mfma_scale_f32_16x16x128_f8f6f4 on FP4 operands, for the waves that `ids` names. matrix.py has the
// layout. `a`, `b`, `c` and `d` point to the first of four registers, and a null `c` is zero. Scales are
// [count, 64].
int64_t multiply_fp4(float* d, const uint32_t* a, const uint32_t* b, const float* c, int64_t register_stride,
                     const int64_t* ids, int64_t count, const uint32_t* a_scales, const uint32_t* b_scales,
                     const double* scale_values) {
  for (int64_t wave = 0; wave < count; wave++, a_scales += LANES, b_scales += LANES) {
    const int64_t first = ids[wave] * LANES;
    Floats left[BLOCK][2], right[BLOCK][2], sums[BLOCKS][SIDE][2];
    Doubles column_scales[BLOCKS][4];
    for (int block = 0; block < BLOCKS; block++) {
      decode_fp4(left, a + first + block * SIDE, register_stride);
      decode_fp4(right, b + first + block * SIDE, register_stride);
      multiply_blocks(sums[block], (const float*)left, right);
    }
    for (int lane = 0; lane < LANES; lane++)
      ((double*)column_scales)[lane] = scale_values[b_scales[lane]] / 4;

    FourFloats results[SIDE][4];  // d may overlap c
    for (int row = 0; row < SIDE; row++) {
      Doubles total[4] = {0};
      for (int block = 0; block < BLOCKS; block++) {
        const double row_scale = scale_values[a_scales[block * SIDE + row]];
        for (int at = 0; at < 4; at++)
          total[at] += widen((const float*)sums[block][row] + 4 * at) * row_scale * column_scales[block][at];
      }
      for (int at = 0; at < 4; at++) {
        if (c) total[at] += widen(c + row % 4 * register_stride + first + row / 4 * SIDE + 4 * at);
        results[row][at] = __builtin_convertvector(total[at], FourFloats);
      }
    }
    for (int row = 0; row < SIDE; row++)
      memcpy(d + row % 4 * register_stride + first + row / 4 * SIDE, results[row], sizeof results[row]);
  }
  return 1;
}

// A run of 8 bf16 values in each of 64 lanes, from the four registers that hold it, as [32][16].
static inline void decode_bf16(Doubles values[BLOCK][4], const uint32_t* registers, int64_t register_stride) {
  for (int pair = 0; pair < 4; pair++, registers += register_stride)
    for (int part = 0; part < 8; part++) {
      const Words words = ((const Words*)registers)[part];
      const Floats halves[2] = {(Floats)(words << 16), (Floats)(words & 0xFFFF0000u)};
      for (int at = 0; at < 4; at++)
        values[part / 2 * 8 + 2 * pair + at / 2][part % 2 * 2 + at % 2] =
            widen((const float*)halves + 4 * at);
    }
}

// v_mfma_f32_16x16x32_bf16, with the operands of multiply_fp4.
int64_t multiply_bf16(float* d, const uint32_t* a, const uint32_t* b, const float* c, int64_t register_stride,
                      const int64_t* ids, int64_t count) {
  for (int64_t wave = 0; wave < count; wave++) {
    const int64_t first = ids[wave] * LANES;
    Doubles left[BLOCK][4], right[BLOCK][4];
    decode_bf16(left, a + first, register_stride);
    decode_bf16(right, b + first, register_stride);

    FourFloats results[SIDE][4];  // d may overlap c
    for (int top = 0; top < SIDE; top += 2) {
      Doubles total[2][4] = {0};
      for (int k = 0; k < BLOCK; k++)
        for (int at = 0; at < 4; at++) {
          total[0][at] += ((const double*)left[k])[top] * right[k][at];
          total[1][at] += ((const double*)left[k])[top + 1] * right[k][at];
        }
      for (int row = top; row < top + 2; row++)
        for (int at = 0; at < 4; at++) {
          Doubles sum = total[row - top][at];
          if (c) sum += widen(c + row % 4 * register_stride + first + row / 4 * SIDE + 4 * at);
          results[row][at] = __builtin_convertvector(sum, FourFloats);
        }
    }
    for (int row = 0; row < SIDE; row++)
      memcpy(d + row % 4 * register_stride + first + row / 4 * SIDE, results[row], sizeof results[row]);
  }
  return 1;
}
