// Twins of ldmatrix, mma, wmma and wgmma.
#include <array>
#include <deque>

#include "fragments.h"
#include "instructions.h"

namespace sim {
namespace {

enum class Element { f16, bf16, tf32 };

Element element_of(const Name &name) { return name.has("tf32") ? Element::tf32 : name.has("bf16") ? Element::bf16 : Element::f16; }
int packed(Element type) { return type == Element::tf32 ? 1 : 2; }

float widened(uint32_t bits, Element type) {
  static const auto halves = [] {
    std::vector<float> table(1 << 16);
    for (uint32_t at = 0; at < table.size(); at++) {
      _Float16 half;
      memcpy(&half, &at, 2);
      table[at] = half;
    }
    return table;
  }();
  if (type == Element::f16) return halves[bits];
  bits = type == Element::bf16 ? bits << 16 : bits & ~0x1fffu;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

float element(const uint32_t *words, int i, Element type) {
  return widened(type == Element::tf32 ? words[i] : words[i / 2] >> i % 2 * 16 & 0xffff, type);
}

const Offer *gather_operands(Operands o, int first, int count) {
  Offer mine;
  for (int i = 0; i < count; i++) mine.words[i] = o.at(first + i);
  return gather(&mine, 4 * count);
}

void ldmatrix(Operands o, bool transposed) {
  if (o.at(4) % 16) fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned row for ldmatrix");
  const Offer *rows = gather_operands(o, 4, 1);
  for (int i = 0; i < 8; i++) {
    const auto [row, column] = fragment::loaded(running_thread() % kWarp, i, transposed);
    ((uint16_t *)&o.at(i / 2))[i % 2] = read_shared<uint16_t>(rows[row].words[0] + 2 * column);
  }
}

// The first lane to go on from a rendezvous assembles the factors for its whole warp.
struct Factors { uint64_t meeting; float a[16][16], b[16][16]; };

template <typename Fill> const Factors &factors(Fill fill) {
  static Factors of_warps[kMostThreads / kWarp];
  Factors &found = of_warps[running_thread() / kWarp];
  if (found.meeting != meetings()) {
    found.meeting = meetings();
    for (unsigned lane = 0; lane < kWarp; lane++) fill(found, lane);
  }
  return found;
}

void add_product(float &sum, const Factors &of, fragment::Cell cell, Element type) {
  for (int k = 0; k < 8 * packed(type); k++) sum += of.a[cell.row][k] * of.b[k][cell.column];
}

void mma(Operands o, Element type) {
  const Offer *all = gather_operands(o, 4, 6);
  const Factors &found = factors([&](Factors &to, int lane) {
    for (int i = 0; i < 4 * packed(type); i++) {
      const auto [row, k] = fragment::mma_a(lane, i, packed(type));
      to.a[row][k] = element(all[lane].words, i, type);
    }
    for (int i = 0; i < 2 * packed(type); i++) {
      const auto [k, column] = fragment::mma_b(lane, i, packed(type));
      to.b[k][column] = element(all[lane].words + 4, i, type);
    }
  });
  for (int i = 0; i < 4; i++) add_product(o.at<float>(i), found, fragment::sums(running_thread() % kWarp, i), type);
}

// WMMA's fragments are opaque. Here a lane has its share of the matrix in the order of memory, which no card does,
// so a kernel that relies on any order fails.
int fragment_words(Element type) { return type == Element::f16 ? 8 : 4; }

void check_wmma(uint32_t address, uint32_t stride_bytes) {
  const Offer *all = gather(&address, 4);
  if (address % 32 || stride_bytes % 16) fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned matrix for wmma");
  if (all[0].words[0] != address) fail(CUDA_ERROR_LAUNCH_FAILED, "a warp disagrees on the address for wmma");
}

void wmma_load(Operands o, Element type, bool along_depth) {
  const int count = fragment_words(type), width = along_depth ? 8 : 16 / packed(type);
  const uint32_t address = o.at(count), stride = o.at(count + 1) * 4 / packed(type);
  check_wmma(address, stride);
  for (int i = 0; i < count; i++) {
    const int word = running_thread() % kWarp * 4 + i % 4;
    o.at(i) = read_shared<uint32_t>(address + word / width * stride + word % width * 4);
  }
}

void wmma_mma(Operands o, Element type, bool a_by_rows, bool b_by_rows) {
  const int count = fragment_words(type), each = 4 * packed(type), depth = 8 * packed(type);
  const Offer *all = gather_operands(o, 8, 2 * count);
  const Factors &found = factors([&](Factors &to, int lane) {
    for (int i = 0, at = lane * each; i < each; i++, at++) {
      (a_by_rows ? to.a[at / depth][at % depth] : to.a[at % 16][at / 16]) = element(all[lane].words, i, type);
      (b_by_rows ? to.b[at / 16][at % 16] : to.b[at % depth][at / depth]) = element(all[lane].words + count, i, type);
    }
  });
  for (int i = 0, at = running_thread() % kWarp * 8; i < 8; i++, at++) add_product(o.at<float>(i), found, {at / 16, at % 16}, type);
}

void wmma_store(Operands o) {
  check_wmma(o.at(0), 4 * o.at(9));
  for (int i = 0, at = running_thread() % kWarp * 8; i < 8; i++, at++) {
    unsigned char *target = shared(o.at(0) + 4 * (at / 16 * o.at(9) + at % 16));
    access(target, 4, true);
    memcpy(target, &o.at(1 + i), 4);
  }
}

// A wgmma reads shared memory both when it is issued and when it is waited for. Only then does it add to the sums.
struct Pending {
  std::vector<float *> sums;
  uint64_t descriptors[2];
  bool transposed[2];
  Element type;
  std::vector<float> terms;

  std::array<float, 16> line(int side, int at) const {
    auto field = [&](int shift) { return uint32_t(descriptors[side] >> shift & 0x3fff) << 4; };
    if (descriptors[side] >> 46 != 1 << 16) fail(CUDA_ERROR_NOT_SUPPORTED, "only the swizzle of 128 bytes is simulated");
    std::array<float, 16> values;
    for (int k = 0; k < 16; k++) {
      const uint32_t address = field(0) + fragment::described(at, k, transposed[side], field(16), field(32));
      values[k] = widened(read_shared<uint16_t>(swizzled(address)), type);
    }
    return values;
  }

  std::vector<float> multiply() const {
    const int thread = running_thread() % 128;
    const std::array<float, 16> rows[] = {line(0, fragment::sums(thread, 0).row), line(0, fragment::sums(thread, 2).row)};
    std::vector<float> found(sums.size());
    for (size_t i = 0; i < sums.size(); i += i % 2 ? 3 : 1) {
      const auto column = line(1, fragment::sums(thread, i).column);
      for (int k = 0; k < 16; k++) found[i] += rows[0][k] * column[k], found[i + 2] += rows[1][k] * column[k];
    }
    return found;
  }
};
struct Queue { bool fenced; std::vector<Pending> open; std::deque<std::vector<Pending>> committed; };
Queue *const queues = new Queue[kMostThreads]();

void wgmma(Operands o, Element type, int count) {
  Queue &queue = queues[running_thread()];
  if (!queue.fenced) fail(CUDA_ERROR_LAUNCH_FAILED, "missing wgmma.fence");
  if (o.at(count + 2) != 1 || o.at(count + 3) != 1 || o.at(count + 4) != 1) fail(CUDA_ERROR_NOT_SUPPORTED, "scales are not simulated");
  Pending product{{(float **)o.list, (float **)o.list + count}, {o.at<uint64_t>(count), o.at<uint64_t>(count + 1)},
                  {o.at(count + 5) != 0, o.at(count + 6) != 0}, type, {}};
  product.terms = product.multiply();
  queue.open.push_back(std::move(product));
}

void wgmma_wait(unsigned left) {
  for (auto &groups = queues[running_thread()].committed; groups.size() > left; groups.pop_front())
    for (const Pending &product : groups.front()) {
      if (memcmp(product.multiply().data(), product.terms.data(), 4 * product.terms.size()))
        fail(CUDA_ERROR_LAUNCH_FAILED, "missing wait: shared memory changed under a wgmma");
      for (size_t i = 0; i < product.sums.size(); i++) *product.sums[i] += product.terms[i];
    }
}

}  // namespace

bool abandon_products() {
  bool any = false;
  for (Queue *queue = queues; queue < queues + kMostThreads; queue++) {
    if (!queue->fenced) continue;
    any |= !queue->open.empty() || !queue->committed.empty();
    *queue = {};
  }
  return any;
}

Twin matrix_twin(const Name &name) {
  const Element type = element_of(name);
  const std::string what = name[0] + " " + name[1];
  if (name[0] == "ldmatrix" && name.has("x4")) return [transposed = name.has("trans")](Operands o) { ldmatrix(o, transposed); };
  if (name[0] == "mma") return [=](Operands o) { mma(o, type); };
  if (what == "wmma load") return [=, along = name.has("a") == name.has("row")](Operands o) { wmma_load(o, type, along); };
  if (what == "wmma mma") return [=](Operands o) { wmma_mma(o, type, name[4] == "row", name[5] == "row"); };
  if (what == "wmma store" && name.has("row")) return wmma_store;
  if (what == "wgmma mma_async") return [=, count = std::stoi(name[4].substr(4)) / 2](Operands o) { wgmma(o, type, count); };
  if (what == "wgmma fence") return [](Operands) { queues[running_thread()].fenced = true; };
  if (what == "wgmma commit_group")
    return [](Operands) { queues[running_thread()].committed.push_back(std::exchange(queues[running_thread()].open, {})); };
  if (what == "wgmma wait_group") return [](Operands o) { wgmma_wait(o.at(o.count - 1)); };
  return nullptr;
}

}  // namespace sim
