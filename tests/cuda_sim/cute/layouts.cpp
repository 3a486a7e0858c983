// Prints how many elements fragments.h places as CuTe does, and how many elsewhere. Then it prints CuTe's slab layouts.
#include <cstdio>
#include <cute/tensor.hpp>

#include "fragments.h"

using namespace cute;
namespace fragment = sim::fragment;

// `layout` maps a thread and a value to `row + rows * column`.
template <typename Layout, typename Ours> void compare(const char *name, Layout layout, int rows, Ours ours) {
  int same = 0, all = 0;
  for (int thread = 0; thread < size<0>(layout); thread++)
    for (int i = 0; i < size<1>(layout); i++, all++) {
      const fragment::Cell cell = ours(thread, i);
      same += layout(thread, i) == cell.row + rows * cell.column;
    }
  printf("%s: %d %d\n", name, same, all - same);
}

template <typename Operation> void compare_mma(int packed) {
  using Traits = MMA_Traits<Operation>;
  compare("mma a", typename Traits::ALayout{}, 16, [=](int lane, int i) { return fragment::mma_a(lane, i, packed); });
  compare("mma b", typename Traits::BLayout{}, 8, [=](int lane, int i) {
    const auto [k, column] = fragment::mma_b(lane, i, packed);
    return fragment::Cell{column, k};
  });
  compare("mma sums", typename Traits::CLayout{}, 16, fragment::sums);
}

// CuTe gives each bit that a lane points to, and each that it receives, a common number.
template <typename Operation> void compare_ldmatrix(bool transposed) {
  typename Copy_Traits<Operation>::SrcLayout source;
  typename Copy_Traits<Operation>::DstLayout target;
  int same = 0;
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < 8; i++) {
      const auto [row, column] = fragment::loaded(lane, i, transposed);
      same += target(lane, 16 * i) == source(row, 16 * column);
    }
  printf("ldmatrix: %d %d\n", same, 256 - same);
}

// 128 lines by 64 halves, by lines. CuTe swizzles addresses, so the memory is aligned as a kernel's is.
template <bool transposed, typename Atom, typename Order> void print_slab(const char *name, Atom atom, Order order) {
  alignas(1024) static half_t memory[128 * 64];
  auto slab = make_tensor(make_smem_ptr(memory), tile_to_shape(atom, Shape<_128, _64>{}, order));
  auto byte = [&](int line, int k) { return unsigned(&slab(line, k) - memory) * 2; };
  int same = 0;
  for (int line = 0; line < 128; line++)
    for (int k = 0; k < 16; k++) {
      const unsigned address = fragment::described(line, k, transposed, 64 * 128, 8 * 128);
      same += (address ^ (address >> 3 & 0x70)) == byte(line, k);
    }
  printf("wgmma descriptor: %d %d\n%s:", same, 128 * 16 - same, name);
  for (int line = 0; line < 128; line++)
    for (int k = 0; k < 64; k++) printf(" %u", byte(line, k));
  printf("\n");
}

int main() {
  compare_mma<SM80_16x8x16_F32BF16BF16F32_TN>(2);
  compare_mma<SM80_16x8x8_F32TF32TF32F32_TN>(1);
  compare_ldmatrix<SM75_U32x4_LDSM_N>(false);
  compare_ldmatrix<SM75_U16x8_LDSM_T>(true);
  compare("wgmma sums", GMMA::CLayout_64xN<128>{}, 64, fragment::sums);
  print_slab<false>("along the depth", GMMA::Layout_K_SW128_Atom<half_t>{}, Step<_1, _2>{});
  print_slab<true>("along the lines", GMMA::Layout_MN_SW128_Atom<half_t>{}, Step<_2, _1>{});
}
