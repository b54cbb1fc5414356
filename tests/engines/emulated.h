// Stands in for primitives.cuh and for CUDA itself, so that a kernel runs with no GPU.
//
// Each thread is a coroutine. A block runs alone until it waits for the others, and a warp until it
// waits for another. So a barrier that is missing gives a wrong result, and not only now and then.

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i64 = long long;
using std::max;
using std::min;

#define INLINE inline
#define UNROLL
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __trap __builtin_trap
#define __popc std::popcount
#define quick_exp expf
#define __int_as_float std::bit_cast<float>
#define threadIdx (emulator::thread->index)
#define blockIdx (emulator::block->index)
#define gridDim (emulator::grid)

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};

namespace emulator {

constexpr size_t kStackBytes = 1 << 16, kSharedBytes = 227 * 1024;

struct Index {
  u32 x;
};

struct Meeting {
  int arrived = 0;
  u32 count = 0;
};

struct Thread {
  Index index;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  const Meeting* waits_at = nullptr;
  u32 count = 0;  // of that meeting, when it arrived
  bool is_done = false;

  bool can_run() const { return !is_done && (!waits_at || waits_at->count != count); }
};

struct Warp {
  Meeting meeting;
  u32 offered[2][32][6];
};

struct Block {
  Index index;
  alignas(128) char memory[kSharedBytes];
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Meeting all, first_threads;
};

inline ucontext_t scheduler;
inline Index grid;
inline Thread* thread;
inline Block* block;
inline bool is_warp_waiting, is_block_waiting;

inline void pause() {
  swapcontext(&thread->context, &scheduler);
}

inline void meet(Meeting& meeting, int size) {
  thread->waits_at = &meeting, thread->count = meeting.count;
  if (++meeting.arrived == size) meeting.arrived = 0, ++meeting.count;
  pause();
}

// Gives what each lane of the warp has offered.
template <class... Words>
auto& exchange(Words... words) {
  Warp& warp = block->warps[thread->index.x / 32];
  auto& offered = warp.offered[warp.meeting.count % 2];
  const u32 own[] = {std::bit_cast<u32>(words)...};
  memcpy(offered[thread->index.x % 32], own, sizeof own);
  meet(warp.meeting, 32);
  return offered;
}

// Returns whether any of its threads are left.
inline bool run_block(bool backwards) {
  const size_t warps = block->warps.size();
  for (is_block_waiting = false; !is_block_waiting;) {
    bool has_run = false;
    for (size_t turn = 0; turn < warps; ++turn) {
      Thread* lanes = &block->threads[(backwards ? warps - 1 - turn : turn) * 32];
      is_warp_waiting = false;
      for (bool goes_on = true; goes_on && !is_warp_waiting; has_run |= goes_on) {
        goes_on = false;
        for (int lane = 0; lane < 32; ++lane) {
          thread = lanes + (backwards ? 31 - lane : lane);
          if (!thread->can_run()) continue;
          goes_on = true;
          swapcontext(&scheduler, &thread->context);
        }
      }
    }
    if (has_run) continue;
    if (!std::ranges::all_of(block->threads, &Thread::is_done)) __trap();
    return false;
  }
  return true;
}

inline void launch(u32 count, u32 threads, bool backwards, void (*kernel)()) {
  static void (*body)();
  body = kernel, grid = {count};
  std::vector<Block> blocks(count);
  for (u32 index = 0; index < count; ++index) {
    Block& own = blocks[backwards ? count - 1 - index : index];
    own.index = {index};
    memset(own.memory, 0xff, kSharedBytes);  // NaN
    own.threads.resize(threads), own.warps.resize(threads / 32);
    for (u32 position = 0; Thread& each : own.threads) {
      each.index = {position++};
      getcontext(&each.context);
      each.context.uc_stack = {.ss_sp = each.stack.get(), .ss_size = kStackBytes};
      each.context.uc_link = &scheduler;
      makecontext(&each.context, +[] { body(), thread->is_done = true; }, 0);
    }
  }
  for (bool goes_on = true; goes_on;) {
    goes_on = false;
    for (block = blocks.data(); block < blocks.data() + count; ++block) {
      goes_on |= run_block(backwards);
    }
  }
}

}  // namespace emulator

inline void __syncwarp() {
  emulator::exchange(0);
}
inline void __syncthreads() {
  emulator::meet(emulator::block->all, emulator::block->threads.size());
}
template <int COUNT>
void sync_first_threads() {
  emulator::meet(emulator::block->first_threads, COUNT);
}
template <class T>
T __shfl_sync(u32, T x, int lane) {
  return std::bit_cast<T>(emulator::exchange(x)[lane][0]);
}
template <class T>
T __shfl_xor_sync(u32 mask, T x, int apart) {
  return __shfl_sync(mask, x, threadIdx.x % 32 ^ apart);
}
inline u32 __ballot_sync(u32, u32 holds) {
  u32 bits = 0;
  for (int lane = 0; auto& offered : emulator::exchange(holds)) bits |= bool(offered[0]) << lane++;
  return bits;
}
inline u32 __byte_perm(u32 a, u32 b, u32 choices) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i)
    result |= u8((u64(b) << 32 | a) >> (choices >> 4 * i & 7) * 8) << 8 * i;
  return result;
}
inline float rsqrtf(float x) {
  return 1 / sqrtf(x);
}

inline float widen(f16 x) {
  return std::bit_cast<_Float16>(x);
}
inline void narrow(float x, f16& to) {
  to = std::bit_cast<f16>(_Float16(x));
}
inline void narrow(float x, bf16& to) {
  const u32 bits = std::bit_cast<u32>(x);
  to.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 thread() {
  return threadIdx.x;
}
inline char* shared_memory() {
  return emulator::block->memory;
}
inline uint4 load_once(const void* from) {
  return *static_cast<const uint4*>(from);
}
inline void count_and_release(u64* counter) {
  ++*counter;
}
inline u64 load_and_acquire(const u64* counter) {
  emulator::is_warp_waiting = emulator::is_block_waiting = true;
  emulator::pause();
  return *counter;
}

inline u32 even_bytes_as_f16(u32 word) {
  return std::bit_cast<u16>(_Float16(i8(word))) | std::bit_cast<u16>(_Float16(i8(word >> 16)))
                                                      << 16;
}
inline void wait_for_earlier_kernels() {}
inline void let_later_kernels_start() {}
inline void start_copy(uint4& to, const void* from, bool exists) {
  to = exists ? *static_cast<const uint4*>(from) : uint4{};
}
inline void commit_copies() {}
template <int>
void wait_for_copies() {}

inline void count(u32& counter) {
  ++counter;
}
inline u32 counted(u32& counter) {
  return counter;
}
inline u32 nanoseconds() {
  static u32 now = -100000;  // so that it wraps around
  return ++now;
}
inline bool rest() {
  emulator::is_warp_waiting = true;
  emulator::pause();
  return false;
}

struct Signal {
  u16 count, missing;
  u32 phases;

  void init(int arrivals) { count = missing = arrivals, phases = 0; }
  void arrive() {
    if (!--missing) missing = count, ++phases;
  }
  bool is_over(u32 lap) { return phases % 2 != lap || rest(); }
};

struct alignas(16) Rows {
  u64 address;
  u32 stride;
  u16 bytes;
  u8 count;
  bool are_weights;
};

inline void prefetch(Rows rows) {
  if ((rows.address | rows.stride | rows.bytes) % 16) __trap();
}
inline void copy(Rows rows, char* to, int pitch, Signal& done) {
  prefetch(rows);
  if (const u32 row = threadIdx.x % 32; row < rows.count) {
    memcpy(to + row * pitch, reinterpret_cast<char*>(rows.address + u64(row) * rows.stride),
           rows.bytes);
  }
  done.arrive();
}
inline void finish_copies() {}

template <class T, class Sum>
void mma(T, Sum (&d)[4], uint4 a, u32 b0, u32 b1) {
  auto& lanes = emulator::exchange(a.x, a.y, a.z, a.w, b0, b1);
  auto element = [](u32 word, int at) {
    const u32 bits = word >> 8 * sizeof(T) * at;
    if constexpr (std::is_same_v<T, bf16>) return std::bit_cast<float>(bits << 16);
    if constexpr (std::is_same_v<T, f16>) return widen(f16{u16(bits)});
    if constexpr (std::is_same_v<T, i8>) return int(i8(bits));
  };
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    for (int part = 0; part < 8; ++part) {
      const u32 left = lanes[lane / 4 * 4 + part % 4][i / 2 + part / 4 * 2];
      const u32 right = lanes[(lane % 4 * 2 + i % 2) * 4 + part % 4][4 + part / 4];
      for (size_t at = 0; at < 4 / sizeof(T); ++at) d[i] += element(left, at) * element(right, at);
    }
  }
}
