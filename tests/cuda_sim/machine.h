// The simulated device: its memory, and the running of one grid.
#pragma once
#include <cuda.h>

#include <string>

#include "abi.h"

namespace sim {

constexpr size_t kMemoryBytes = size_t(2) << 30;
constexpr unsigned kStaticSharedBytes = 48 << 10, kSharedBytes = 99 << 10;

struct Allocation { uintptr_t begin, end; CUcontext context; };

uintptr_t allocate(size_t bytes, CUcontext context);  // 0 if there is no room
bool release(uintptr_t address);
const Allocation *find(uintptr_t address, size_t bytes);

struct Grid {
  const Kernel *kernel;
  Dim3 blocks, threads;
  unsigned dynamic_shared;
  std::string parameters;
  CUcontext context;
};

struct Fault { CUresult code = CUDA_SUCCESS; std::string message; };

// Threads take turns in rising or in falling order. By default, that alternates from block to block.
enum class Order { alternating, rising, falling };

Fault run(const Grid &grid, Order order);

}  // namespace sim
