// A block of a resident kernel. WARPS warps compute. The others wait for no barrier, and so keep
// memory busy: one fetches weights into the L2 cache, and COPIERS copy them on into a ring in
// shared memory.
//
// The generated code defines BLOCKS, WARPS, COPIERS, SLOTS, CHUNK, SCRATCH, STAGED, WORDS,
// FAULTS and LOADS_MANY_ROWS.

constexpr int THREADS = WARPS * 32;
constexpr int TILE = 8;            // a slot of the ring has CHUNK bytes of this many rows
constexpr int PITCH = CHUNK + 64;  // so that two rows meet in no bank
constexpr u32 PATIENCE = 1 << 25;  // tries, after which a wait is an error and not a hang

struct Arguments {
  // For each phase WORDS words: a step's stage and first block, its operands, and so on until a 0.
  const u64* records;
  const Rows* reads;  // each block's, in the order of use, and ended by empty ones
  u64* arrivals;      // at barriers. It only grows, and is a multiple of their number in between.
  char* origin;       // null. From it the compiler can tell that an address is in global memory.
  int phases, reads_per_block;
  u32 page_time;       // in ns, for 4,096 bytes, at which the blocks together keep memory just busy
  int lookahead;       // the reads that may wait in the L2 cache for room in the ring
  u32 slow_page_time;  // while the block waits at a barrier
  i64* faults[FAULTS];
};

struct Shared {
  char ring[SLOTS][TILE * PITCH];
  char scratch[SCRATCH];  // its first STAGED bytes are a prologue's result
  u64 record[WORDS];
  float exchange[2][WARPS];
  Signal full[SLOTS], empty[SLOTS];
  u32 fetched, taken;  // slots' worth of weights, so far
  u32 crossings;       // into and out of barriers
};

template <class Condition>
INLINE void wait_until(Condition holds) {
  for (u32 tries = 0; !holds();) {
    if (++tries == PATIENCE) __trap();
  }
}

struct Turn {
  int slot = 0;
  u32 lap = 0;

  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, lap ^= 1;
  }
};

// What a computing thread keeps between stages.
struct Block {
  const Arguments& arguments;
  Shared& shared;
  const u32 zero = reinterpret_cast<u64>(arguments.origin);  // unknown to the compiler
  Turn ring;
  int exchanges = 0;

  template <class T>
  INLINE T* global(u64 address) const {
    return reinterpret_cast<T*>(arguments.origin + address);
  }
  INLINE static void sync() { sync_first_threads<THREADS>(); }

  // It lies in the padding at the end of a prologue's row.
  INLINE float& statistic(u32 row, int pitch) {
    return reinterpret_cast<float*>(shared.scratch + (row + 1) * pitch)[-1];
  }

  INLINE const char* take_slot() {
    wait_until([&] { return shared.full[ring.slot].is_over(ring.lap); });
    return shared.ring[ring.slot];
  }
  // `loaded` depends on every load from the slot. The signal is made to depend on it in turn: it
  // would otherwise overtake loads that wait behind global ones, and the next copy would beat them.
  INLINE void release_slot(u32 loaded, bool is_first_thread) {
    shared.empty[ring.slot + (loaded & zero)].arrive();
    if (is_first_thread) count(shared.taken);
    ring.advance();
  }
};

// One of a thread's vectors. A thread with none to take repeats another's, and stores nothing.
struct Spot {
  u32 row, vector;
  bool is_own;
};

// SIZE neighbouring threads take a row. A *unit* is as many rows as a block takes at once.
template <int SIZE, int ROWS, int VECTORS>
struct Team {
  static constexpr u32 UNITS = parts_of(ROWS, THREADS / SIZE);

  INLINE static Spot spot(u32 unit, int turn) {
    const u32 row = unit * (THREADS / SIZE) + thread() / SIZE;
    const u32 vector = turn * SIZE + thread() % SIZE;
    return {min(row, ROWS - 1u), min(vector, VECTORS - 1u), row < ROWS && vector < VECTORS};
  }

  template <class Combine>
  INLINE static float reduce(Block& block, float x, Combine combine) {
    UNROLL for (int apart = 1; apart < SIZE && apart < 32; apart *= 2) {
      x = combine(x, __shfl_xor_sync(ALL_LANES, x, apart));
    }
    if constexpr (SIZE > 32) {
      float* of_warps = block.shared.exchange[block.exchanges++ % 2];
      if (thread() % 32 == 0) of_warps[thread() / 32] = x;
      block.sync();
      of_warps += thread() / SIZE * (SIZE / 32);
      x = of_warps[0];
      UNROLL for (int warp = 1; warp < SIZE / 32; ++warp) x = combine(x, of_warps[warp]);
    }
    return x;
  }
  INLINE static float sum(Block& block, float x) {
    return reduce(block, x, [](float a, float b) { return a + b; });
  }
  INLINE static float largest(Block& block, float x) {
    return reduce(block, x, [](float a, float b) { return larger(a, b); });
  }
};

// Walks the block's reads. The lanes hold the next 32 to 64 of them, so none is waited for.
template <class Visit>
INLINE void for_each_read(const Arguments& arguments, Visit visit) {
  const uint4* list = reinterpret_cast<const uint4*>(arguments.reads) +
                      blockIdx.x * arguments.reads_per_block + threadIdx.x % 32;
  for (uint4 far = *list;;) {
    const uint4 near = far;
    far = *(list += 32);
    _Pragma("unroll 1") for (int lane = 0; lane < 32; ++lane) {
      u32 words[] = {near.x, near.y, near.z, near.w};
      EACH(i, 4) words[i] = __shfl_sync(ALL_LANES, words[i], lane);
      Rows rows;
      memcpy(&rows, words, sizeof rows);
      if (!rows.count) return;
      visit(rows);
    }
  }
}

// Waits until `counter` has passed `number`. `seen` is its last known value.
INLINE void wait_past(u32& counter, int number, int& seen) {
  wait_until([&] { return seen > number || (seen = counted(counter)) > number || rest(); });
  __syncwarp();
}

// The bytes between two looks at the clock. With fewer, one warp could not keep memory busy.
constexpr u32 BURST = 12 * 1024;

// Reads are paced to just below what memory can deliver. Any faster, and they would queue up in
// front of the loads that the computing warps are waiting for. A barrier waits for the longest
// queue of all, so during one they slow down further.
INLINE void fetch(const Arguments& arguments, Shared& shared) {
  int fetched = 0, taken = 0;
  u32 last = nanoseconds(), unpaced = 0;
  for_each_read(arguments, [&](Rows rows) {
    if (unpaced >= BURST) {
      wait_past(shared.taken, fetched - SLOTS - arguments.lookahead, taken);
      const bool is_at_barrier = counted(shared.crossings) % 2;
      const u32 pause =
          unpaced * (is_at_barrier ? arguments.slow_page_time : arguments.page_time) / 4096;
      u32 elapsed;
      wait_until([&] { return (elapsed = nanoseconds() - last) >= pause; });
      __syncwarp();
      // It makes up for being a little late, but not for a stall.
      last += elapsed - min(elapsed - pause, 2 * arguments.page_time);
      unpaced = 0;
    }
    unpaced += rows.count * rows.bytes;
    if (arguments.lookahead || !rows.are_weights) prefetch(rows);
    fetched += rows.are_weights;
    if (rows.are_weights && threadIdx.x % 32 == 0) count(shared.fetched);
  });
}

INLINE void copy_weights(const Arguments& arguments, Shared& shared) {
  const int own = threadIdx.x / 32 - WARPS - 1;
  int number = 0, fetched = 0;
  Turn ring;
  for_each_read(arguments, [&](Rows rows) {
    if (!rows.are_weights) return;
    if (number % COPIERS == own) {
      wait_past(shared.fetched, number, fetched);
      wait_until([&] { return shared.empty[ring.slot].is_over(ring.lap ^ 1); });
      // A product's loads of its rows would wait behind a burst of copies.
      if (LOADS_MANY_ROWS) finish_copies();
      __syncwarp();
      copy(rows, shared.ring[ring.slot], PITCH, shared.full[ring.slot]);
    }
    ++number, ring.advance();
  });
  finish_copies();
}

// Works through the block's record. It is generated.
INLINE void run_steps(Block& block);

INLINE void run_phases(const Arguments& arguments) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (threadIdx.x < SLOTS) {
    shared.full[threadIdx.x].init(32);  // a copier's lanes
    shared.empty[threadIdx.x].init(THREADS);
  }
  if (threadIdx.x == 0) shared.fetched = shared.taken = shared.crossings = 0;
  __syncthreads();
  if (threadIdx.x >= THREADS + 32) return copy_weights(arguments, shared);
  if (threadIdx.x >= THREADS) return fetch(arguments, shared);

  Block block{arguments, shared};
  const u64* records = arguments.records + min(threadIdx.x, WORDS - 1u);
  u64 word = records[0], expected = 0;
  if (threadIdx.x == 0 && arguments.phases > 1) {
    const u64 in_a_launch = u64(arguments.phases - 1) * BLOCKS;
    expected = load_and_acquire(arguments.arrivals) / in_a_launch * in_a_launch;
  }
  for (int phase = 0; phase < arguments.phases; ++phase) {
    if (phase) block.sync();
    if (threadIdx.x < WORDS) shared.record[threadIdx.x] = word;
    if (phase && threadIdx.x == 0) {
      count(shared.crossings);
      count_and_release(arguments.arrivals);
      expected += BLOCKS;
      wait_until([&] { return load_and_acquire(arguments.arrivals) >= expected; });
      count(shared.crossings);
    }
    block.sync();
    word = records[min(phase + 1, arguments.phases - 1) * WORDS];
    run_steps(block);
  }
}
