// CUDA C++ as the host's compiler sees it.
#pragma once
#include <math.h>
#include <string.h>

#include "abi.h"

#define __global__
#define __device__
#define __grid_constant__
#define __cvta_generic_to_shared(p) ((unsigned char *)(p) - sim_dynamic_shared + sim::kFirstSharedAddress)
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("sim_shared")))
#define __syncthreads sim_barrier
// Reading the place is no access of the kernel's, so it goes unchecked.
#define SIM_PLACE(field) sim::place<&sim::Place::field>()
#define threadIdx SIM_PLACE(thread)
#define blockIdx SIM_PLACE(block)
#define blockDim SIM_PLACE(block_dim)
#define gridDim SIM_PLACE(grid_dim)

extern "C" __attribute__((weak, visibility("hidden"))) char __start_sim_shared[], __stop_sim_shared[];

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

template <typename T> __attribute__((noinline, no_sanitize("kernel-address"))) void sim_store_unchecked(T *at, T value) {
  *at = value;
}
// Nothing interrupts a fiber here. It is checked as a read, so it races with plain stores and not with its like.
template <typename T> __forceinline__ T sim_exchange(T *at, T value) {
  const T old = *at;
  sim_store_unchecked(at, value);
  return old;
}
template <typename T> __forceinline__ T atomicAdd(T *at, decltype(T()) value) { return sim_exchange(at, *at + value); }
template <typename T> __forceinline__ T atomicMin(T *at, decltype(T()) value) { return sim_exchange(at, *at < value ? *at : value); }
template <typename T> __forceinline__ T atomicMax(T *at, decltype(T()) value) { return sim_exchange(at, *at > value ? *at : value); }
template <typename T> __forceinline__ T atomicCAS(T *at, T guess, T value) { return sim_exchange(at, *at == guess ? value : *at); }

template <typename T> __forceinline__ T __shfl_xor_sync(unsigned members, T value, int mask) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = sim_shuffle_xor(members, bits, mask);
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Twins of the conversions of inline PTX. Those of the other instructions are in the driver.
namespace ptx {

__forceinline__ void cvt_f32_f16(float &out, unsigned short in) {
  _Float16 half;
  memcpy(&half, &in, sizeof half);
  out = half;
}

__forceinline__ void cvt_rn_f16_f32(unsigned short &out, float in) {
  _Float16 half = in;
  memcpy(&out, &half, sizeof half);
}

}  // namespace ptx

namespace sim {

#define SIM_UNCHECKED __attribute__((no_sanitize("kernel-address", "alignment"), noinline))

template <Dim3 Place::*field> SIM_UNCHECKED Dim3 place() { return sim_place.*field; }

template <typename... Ts> SIM_UNCHECKED void instruction(const char *name, Ts &&...operands) {
  void *const list[] = {(void *)&operands..., nullptr};
  sim_instruction(name, list, sizeof...(Ts));
}

// Parameters lie in the launch's buffer in order, each at its natural alignment.
template <typename T> constexpr size_t after(size_t at) { return (at + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T); }

template <typename... Ts> constexpr size_t parameter_bytes(void (*)(Ts...)) {
  size_t at = 0;
  ((at = after<Ts>(at)), ...);
  return at;
}

template <typename... Ts> constexpr size_t last_parameter(void (*function)(Ts...)) {
  size_t bytes = 0;
  ((bytes = sizeof(Ts)), ...);
  return parameter_bytes(function) - bytes;
}

template <typename T> SIM_UNCHECKED T take(const char *parameters, size_t &at) {
  T value;
  at = after<T>(at);
  memcpy(&value, parameters + at - sizeof(T), sizeof(T));
  return value;
}

template <typename... Ts> void call(void (*function)(Ts...), const char *parameters) {
  // Only braces fix the order in which arguments are evaluated.
  struct InOrder { InOrder(void (*f)(Ts...), Ts... values) { f(values...); } };
  size_t at = 0;
  InOrder{function, take<Ts>(parameters, at)...};
}

}  // namespace sim

#define SIM_EXPORT(function, threads)                                                                     \
  extern "C" __attribute__((visibility("default"))) const sim::Kernel sim_kernel = {                      \
      #function, sim::parameter_bytes(function), sim::last_parameter(function), threads,                  \
      [](const char *p) { sim::call(function, p); }, __start_sim_shared, __stop_sim_shared};
