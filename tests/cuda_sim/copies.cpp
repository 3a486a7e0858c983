// Twins of cp.async, of TMA with its tensor maps, and of mbarrier.
//
// A copy fills its target with NaN when it starts, and lands only when it is waited for.
#include <algorithm>
#include <deque>
#include <map>

#include "instructions.h"

namespace sim {
namespace {

struct Chunk { uint32_t target; const char *source; uint32_t bytes; };
struct Groups { std::vector<Chunk> open; std::deque<std::vector<Chunk>> committed; };
auto &groups = *new std::map<unsigned, Groups>;

void spoil(uint32_t address, size_t bytes) {
  access(shared(address), bytes, true);
  memset(shared(address), 0xff, bytes);
}

void start_chunk(Operands o) {
  const Chunk chunk{o.at(0), o.at<const char *>(1), o.at(3)};
  if (o.at(2) != 16 || chunk.bytes > 16) fail(CUDA_ERROR_NOT_SUPPORTED, "only copies of 16 bytes are simulated");
  if (chunk.target % 16 || (chunk.bytes && uintptr_t(chunk.source) % 16)) fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned cp.async");
  if (chunk.bytes) access(chunk.source, chunk.bytes, false);
  spoil(chunk.target, 16);
  groups[running_thread()].open.push_back(chunk);
}

void land_chunks(Operands o) {
  for (auto &committed = groups[running_thread()].committed; committed.size() > o.at(0); committed.pop_front())
    for (const Chunk &chunk : committed.front()) {
      access(shared(chunk.target), 16, true);
      memset(shared(chunk.target), 0, 16);
      if (chunk.bytes) memcpy(shared(chunk.target), chunk.source, chunk.bytes);
    }
}

// What the driver's opaque 128 bytes hold here. For im2col, `box` is channels by pixels.
struct Map {
  const char *data;
  uint64_t flags;
  uint64_t strides[4];
  uint32_t sizes[5];
  uint16_t box[5];
  int16_t lower[3], upper[3];
  uint8_t steps[3], rank, itemsize, is_swizzled, is_im2col;
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));
// Bit 85 of a map. Like the drivers up to CUDA 13.1, this one always sets it, and like Blackwell it then fails.
constexpr uint64_t kLargeArray = 1 << 21, kLargeArrayBytes = 128 << 10;

uint64_t span(const Map &map) {
  uint64_t bytes = uint64_t(map.sizes[0]) * map.itemsize;
  for (int axis = 1; axis < map.rank; axis++) bytes += (map.sizes[axis] - 1) * map.strides[axis - 1];
  return bytes;
}

struct Box {
  Map map;
  uint32_t target;
  int start[5];
  uint16_t offsets[3];

  size_t rows() const {
    size_t count = 1;
    for (int axis = 1; axis < (map.is_im2col ? 2 : map.rank); axis++) count *= map.box[axis];
    return count;
  }
  size_t bytes() const { return rows() * map.box[0] * map.itemsize; }

  // An im2col box walks the windows' corners within the bounding box, and then goes on to the next sample.
  void advance(int *at) const {
    for (int axis = 1; axis < map.rank; axis++) {
      if (map.is_im2col && axis == map.rank - 1) return void(at[axis]++);
      at[axis] += map.is_im2col ? map.steps[axis - 1] : 1;
      if (at[axis] < (map.is_im2col ? int(map.sizes[axis]) + map.upper[axis - 1] : start[axis] + map.box[axis])) return;
      at[axis] = map.is_im2col ? map.lower[axis - 1] : start[axis];
    }
  }

  void land() const {
    int at[5];
    std::copy_n(start, 5, at);
    uint32_t address = target;
    for (size_t row = rows(); row--; advance(at)) {
      const char *source = map.data;
      bool inside = true;
      for (int axis = 1; axis < map.rank; axis++) {
        const int coordinate = at[axis] + (map.is_im2col && axis < map.rank - 1 ? offsets[axis - 1] : 0);
        inside &= uint32_t(coordinate) < map.sizes[axis];
        source += int64_t(coordinate) * map.strides[axis - 1];
      }
      for (int i = start[0]; i < start[0] + map.box[0]; i++, address += map.itemsize) {
        unsigned char *element = shared(map.is_swizzled ? swizzled(address) : address);
        memset(element, 0, map.itemsize);
        if (!inside || uint32_t(i) >= map.sizes[0]) continue;
        access(source + i * map.itemsize, map.itemsize, false);
        memcpy(element, source + i * map.itemsize, map.itemsize);
      }
    }
    publish(shared(target), bytes());
  }
};

struct Barrier { uint32_t arrivals, missing, phase; int64_t bytes; std::vector<Box> boxes; };
auto &barriers = *new std::map<uint32_t, Barrier>;

Barrier &barrier_at(uint32_t address) {
  read_shared<uint64_t>(address);
  if (!barriers.count(address)) fail(CUDA_ERROR_LAUNCH_FAILED, "an mbarrier that was not initialised");
  return barriers[address];
}

void start_box(Operands o, int rank, bool is_im2col) {
  Box box{*o.at<const Map *>(1), o.at(0), {}, {}};
  const Map &map = box.map;
  if (o.at<uint64_t>(1) % 64 || box.target % 128) fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned tensor map or box");
  if (map.rank != rank || map.is_im2col != is_im2col) fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "a tensor map of another kind");
  if (map.flags != kLargeArray * (span(map) >= kLargeArrayBytes)) fail(CUDA_ERROR_ILLEGAL_ADDRESS, "bit 85 of a tensor map is wrong");
  for (int axis = 0; axis < rank; axis++) box.start[axis] = o.at<int>(2 + axis);
  if (box.start[0] * map.itemsize % 16) fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "a box that starts between chunks");
  for (int axis = 0; is_im2col && axis < rank - 2; axis++) {
    box.offsets[axis] = o.at<uint16_t>(3 + rank + axis);
    const int corner = box.start[1 + axis];
    if (corner < map.lower[axis] || corner >= int(map.sizes[1 + axis]) + map.upper[axis] || box.offsets[axis] >> 16 / (rank - 2))
      fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "a window outside the bounding box");
  }
  spoil(box.target, box.bytes());
  barrier_at(o.at(2 + rank)).boxes.push_back(box);
}

void arrive(Barrier &barrier, uint32_t bytes) {
  if (!barrier.missing) fail(CUDA_ERROR_LAUNCH_FAILED, "missing wait: too many arrivals at an mbarrier");
  barrier.missing--, barrier.bytes += bytes;
  progress();
}

void try_wait(Operands o) {
  Barrier &barrier = barrier_at(o.at(1));
  if (barrier.phase == o.at(2) && !barrier.missing) {
    for (const Box &box : std::exchange(barrier.boxes, {})) box.land(), barrier.bytes -= box.bytes();
    if (!barrier.bytes) barrier.phase ^= 1, barrier.missing = barrier.arrivals, progress();
  }
  if (!(o.at(0) = barrier.phase != o.at(2))) poll();
}

CUresult encode(CUtensorMap *target, Map map, CUtensorMapDataType type, const cuuint64_t *sizes, const cuuint64_t *strides,
                CUtensorMapSwizzle swizzle, bool is_valid) {
  map.itemsize = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : type == CU_TENSOR_MAP_DATA_TYPE_UINT32 ? 4 : 0;
  map.flags = kLargeArray;
  map.is_swizzled = swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
  const unsigned row = map.box[0] * map.itemsize;
  is_valid &= map.itemsize && uintptr_t(target) % 64 == 0 && uintptr_t(map.data) % 16 == 0 && row % 16 == 0;
  is_valid &= map.is_swizzled ? row == 128 : swizzle == CU_TENSOR_MAP_SWIZZLE_NONE;
  for (int axis = 0; axis < map.rank; axis++) {
    is_valid &= (map.sizes[axis] = sizes[axis]) && sizes[axis] >> 32 == 0;
    if (axis) is_valid &= (map.strides[axis - 1] = strides[axis - 1]) % 16 == 0 && strides[axis - 1] >> 40 == 0;
  }
  memcpy(target, &map, sizeof map);
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

bool abandon_copies() {
  bool any = false;
  for (auto &[_, own] : groups) any |= !own.open.empty() || std::any_of(own.committed.begin(), own.committed.end(), [](auto &g) { return !g.empty(); });
  for (auto &[_, barrier] : barriers) any |= !barrier.boxes.empty();
  groups.clear(), barriers.clear();
  return any;
}

Twin copy_twin(const Name &name) {
  if (name[0] == "fence") return [](Operands) {};
  if (name[0] == "cp" && name.has("tensor")) return [=](Operands o) { start_box(o, name[4][0] - '0', name.has("im2col")); };
  if (name[0] == "cp" && name.has("cg")) return start_chunk;
  if (name[0] == "cp" && name.has("wait_group")) return land_chunks;
  if (name[0] == "cp" && name.has("commit_group"))
    return [](Operands) { groups[running_thread()].committed.push_back(std::exchange(groups[running_thread()].open, {})); };
  if (name[0] != "mbarrier") return nullptr;
  if (name.has("init")) return [](Operands o) { spoil(o.at(0), 8), barriers[o.at(0)] = {o.at(1), o.at(1), 0, 0, {}}; };
  if (name.has("arrive")) return [bytes = name.has("expect_tx")](Operands o) { arrive(barrier_at(o.at(1)), bytes ? o.at(2) : 0); };
  return name.has("try_wait") && name.has("parity") ? try_wait : Twin();
}

}  // namespace sim

extern "C" {

CUresult cuTensorMapEncodeTiled(CUtensorMap *target, CUtensorMapDataType type, cuuint32_t rank, void *data,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  if (rank < 1 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
  sim::Map map{(const char *)data};
  bool is_valid = !interleave && !fill;
  for (map.rank = 0; map.rank < rank; map.rank++) is_valid &= (map.box[map.rank] = box[map.rank]) && box[map.rank] <= 256 && steps[map.rank] == 1;
  return sim::encode(target, map, type, sizes, strides, swizzle, is_valid);
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *target, CUtensorMapDataType type, cuuint32_t rank, void *data,
                                 const cuuint64_t *sizes, const cuuint64_t *strides, const int *lower, const int *upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill fill) {
  if (rank < 3 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
  sim::Map map{(const char *)data};
  map.rank = rank, map.is_im2col = true, map.box[0] = channels, map.box[1] = pixels;
  bool is_valid = !interleave && !fill && channels && channels <= 256 && pixels && pixels <= 1024 && steps[rank - 1] == 1;
  const int bound = 1 << (16 / (rank - 2) - 1);
  for (unsigned axis = 0; axis < rank - 2; axis++) {
    map.lower[axis] = lower[axis], map.upper[axis] = upper[axis], map.steps[axis] = steps[1 + axis];
    is_valid &= std::min(lower[axis], upper[axis]) >= -bound && std::max(lower[axis], upper[axis]) < bound;
    is_valid &= steps[1 + axis] && steps[1 + axis] <= 8 && int64_t(sizes[1 + axis]) + upper[axis] > lower[axis];
  }
  return sim::encode(target, map, type, sizes, strides, swizzle, is_valid);
}

}
