// The instructions that our kernels need. All that follows this file is plain CUDA C++.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define IS_HOPPER_OR_LATER (__CUDA_ARCH__ >= 900)

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

INLINE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
INLINE void narrow(float x, f16& to) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}
INLINE void narrow(float x, bf16& to) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(x));
}

// For the weights of a softmax. Unlike `__expf`, it spends nothing on subnormal results.
INLINE float quick_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.442695041f));
  return power;
}

// Of a thread that computes. From `threadIdx.x` the compiler would work out the indices of all
// stages at the start, and then spill them.
INLINE u32 thread() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < WARPS * 32);
  return index;
}

INLINE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}
INLINE u32 in_shared(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// For what is read once, so that it pushes nothing else out of the caches.
INLINE uint4 load_once(const void* from) {
  return __ldcs(static_cast<const uint4*>(from));
}

template <int COUNT>
INLINE void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
}
INLINE void count_and_release(u64* counter) {
  asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(counter) : "memory");
}
INLINE u64 load_and_acquire(const u64* counter) {
  u64 seen;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(counter) : "memory");
  return seen;
}

// Bytes 0 and 2. The conversion unit could not keep up with memory, but a byte under 0x64 is 1024
// more than itself.
INLINE u32 even_bytes_as_f16(u32 word) {
  u32 both;  // (word & 0x00ff00ff) ^ 0x64806480, which the compiler would make two instructions
  asm("lop3.b32 %0, %1, 0x00ff00ff, 0x64806480, 0x6a;" : "=r"(both) : "r"(word));
  asm("sub.f16x2 %0, %0, %1;" : "+r"(both) : "r"(0x64806480));
  return both;
}

// Programmatic dependent launch.
INLINE void wait_for_earlier_kernels() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
INLINE void let_later_kernels_start() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// What is read once is the first to leave the L2 cache.
constexpr u64 EVICT_FIRST = 0x12F0000000000000;

// A thread's own copies into shared memory. One that does not exist reads nothing, and gives zeros.
INLINE void start_copy(uint4& to, const void* from, bool exists = true) {
  // Blocks have one dimension, so this changes nothing. But ptxas 13.0 would split a plain sum into
  // a uniform part and the rest, and with a cache hint that is an illegal instruction.
  const u32 address = max(in_shared(&to), threadIdx.y);
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0;"
      " cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, p, %3; }" ::"r"(address),
      "l"(from), "r"(u32(exists)), "l"(EVICT_FIRST)
      : "memory");
}
INLINE void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}
template <int STILL_UNDER_WAY>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_UNDER_WAY) : "memory");
}

// A counter in shared memory, which orders nothing else.
INLINE void count(u32& counter) {
  asm volatile("red.relaxed.cta.shared.add.u32 [%0], 1;" ::"r"(in_shared(&counter)));
}
INLINE u32 counted(u32& counter) {
  u32 seen;
  asm volatile("ld.relaxed.cta.shared.u32 %0, [%1];" : "=r"(seen) : "r"(in_shared(&counter)));
  return seen;
}
// Not the processor's clock, which slows down under load.
INLINE u32 nanoseconds() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}
// Leaves the processor to the other warps for a moment. It is always false.
INLINE bool rest() {
  __nanosleep(40);
  return false;
}

#if IS_HOPPER_OR_LATER
#define WAIT "try_wait"  // which sleeps
#else
#define WAIT "test_wait"
#endif

// An mbarrier. `lap` is the parity of the phase that is asked about.
struct Signal {
  u64 state;

  INLINE void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(in_shared(this)), "r"(count));
  }
  INLINE void arrive() {
    asm volatile("{ .reg .b64 s; mbarrier.arrive.shared.b64 s, [%0]; }" ::"r"(in_shared(this))
                 : "memory");
  }
  INLINE bool is_over(u32 lap) {
    u32 over;
    asm volatile("{ .reg .pred p; mbarrier." WAIT
                 ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(over)
                 : "r"(in_shared(this)), "r"(lap)
                 : "memory");
    return over;
  }
};

// Some rows of global memory.
struct alignas(16) Rows {
  u64 address;
  u32 stride;
  u16 bytes;
  u8 count;
  bool are_weights;
};

// A whole warp calls it, and each lane arrives at `done`. It is no bulk copy, since a fence waits
// for all those of its processor: for 2 us, where it would take 0.8.
INLINE void copy(Rows rows, char* to, int pitch, Signal& done) {
  _Pragma("unroll 1") for (u32 at = threadIdx.x % 32 * 16; at < rows.bytes; at += 32 * 16) {
    UNROLL for (u32 row = 0; row < 8; ++row) {
      if (row >= rows.count) continue;
      const u64 from = rows.address + at + u64(row) * rows.stride;
      start_copy(*reinterpret_cast<uint4*>(to + at + row * pitch), reinterpret_cast<void*>(from));
    }
  }
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(in_shared(&done))
               : "memory");
}
INLINE void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}
// Into the L2 cache, by a whole warp. Earlier GPUs have no instruction for it.
INLINE void prefetch(Rows rows) {
#if IS_HOPPER_OR_LATER
  constexpr u64 EVICT_NORMAL = 0x1000000000000000;
  u32 is_elected;  // with `lane == 0`, the compiler would loop over the lanes around each row
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  if (!is_elected) return;
  auto fetch = [&](u32 row) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                     rows.address + u64(row) * rows.stride),
                 "r"(u32(rows.bytes)), "l"(rows.are_weights ? EVICT_FIRST : EVICT_NORMAL));
  };
  if (rows.count == 8) {  // with no branch between them, the instructions overlap
    UNROLL for (u32 row = 0; row < 8; ++row) fetch(row);
  } else {
    _Pragma("unroll 1") for (u32 row = 0; row < rows.count; ++row) fetch(row);
  }
#endif
}

// d += a @ b, for 16 rows of a, 8 columns of b, and 32 bytes of each. `a` has the rows lane / 4 in
// its even words, and 8 further down in its odd ones.
#define MMA(TYPE, SUM, CONSTRAINT, SHAPE)                                                        \
  INLINE void mma(TYPE, SUM(&d)[4], uint4 a, u32 b0, u32 b1) {                                   \
    asm volatile(                                                                                \
        "mma.sync.aligned." SHAPE " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"       \
        : "+" CONSTRAINT(d[0]), "+" CONSTRAINT(d[1]), "+" CONSTRAINT(d[2]), "+" CONSTRAINT(d[3]) \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                             \
  }
MMA(bf16, float, "f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(f16, float, "f", "m16n8k16.row.col.f32.f16.f16.f32")
MMA(i8, int, "r", "m16n8k32.row.col.s32.s8.s8.s32")
