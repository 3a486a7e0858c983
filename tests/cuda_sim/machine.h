// The simulated device: its memory, and the running of one grid.
#pragma once
#include <cuda.h>

#include <string>

#include "abi.h"

namespace sim {

constexpr size_t kMemoryBytes = size_t(2) << 30;
constexpr unsigned kStaticSharedBytes = 48 << 10, kSharedBytes = 227 << 10, kMostThreads = 1024, kWarp = 32;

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

// The rest is for the thread that is running.
unsigned running_thread();
// Abandons the thread where it stands.
void fail(CUresult code, const char *what);
void access(const void *address, size_t bytes, bool write);
// Any thread may now read this shared memory, with no barrier before it.
void publish(const void *address, size_t bytes);

// Waits for the whole warp, and gives what each lane offered. That holds until the warp next meets.
struct Offer { uint32_t words[16]; };
const Offer *gather(const void *offered, size_t bytes);
// A number that is new each time that this warp has met.
uint64_t meetings();

// Lets the others run. If none of them makes `progress`, the block hangs.
void poll();
void progress();
// At the end of a block: whether copies or products were never waited for.
bool abandon_async_work();

}  // namespace sim
