// Which element of a matrix each thread holds in each of its registers, from the tables of the PTX manual.
// test_layouts.py compares these with CuTe's.
#pragma once

namespace sim::fragment {

struct Cell { int row, column; };

// mma.m16n8k16 has `packed` = 2 halves in a register, and m16n8k8 for TF32 has 1. `i` counts elements.
constexpr Cell mma_a(int lane, int i, int packed) {
  return {lane / 4 + i / packed % 2 * 8, (lane % 4 + i / packed / 2 * 4) * packed + i % packed};
}
// The row is the depth.
constexpr Cell mma_b(int lane, int i, int packed) { return {(lane % 4 + i / packed * 4) * packed + i % packed, lane / 4}; }
// For mma, and for wgmma with its 128 threads.
constexpr Cell sums(int thread, int i) {
  return {thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8, i / 4 * 8 + thread % 4 * 2 + i % 2};
}
// For ldmatrix: the row is the lane that gave the address, and the column counts halves from it.
constexpr Cell loaded(int lane, int i, bool transposed) {
  const int near = lane % 4 * 2 + i % 2, far = lane / 4;
  return {i / 2 * 8 + (transposed ? near : far), transposed ? far : near};
}
// For wgmma with the swizzle of 128 bytes: how far an element is from a descriptor's address, before the swizzle.
constexpr unsigned described(int line, int k, bool transposed, unsigned leading, unsigned stride) {
  return transposed ? line / 64 * leading + line % 64 * 2 + k / 8 * stride + k % 8 * 128
                    : line / 8 * stride + line % 8 * 128 + k * 2;
}

}  // namespace sim::fragment
