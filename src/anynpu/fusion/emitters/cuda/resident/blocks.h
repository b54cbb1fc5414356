// A block of a resident kernel. WARPS warps compute, and one more streams weights into a ring in
// shared memory. It waits for no barrier, so memory stays busy while the others do.
//
// The generated code defines BLOCKS, WARPS, SLOTS, CHUNK, SCRATCH, STAGED, WORDS and FAULTS.

constexpr int THREADS = WARPS * 32;
constexpr int TILE = 8;            // a slot of the ring has CHUNK bytes of this many rows
constexpr int PITCH = CHUNK + 64;  // so that two rows meet in no bank
constexpr u32 ALL_LANES = ~0u;
constexpr u32 PATIENCE = 1 << 28;  // tries, after which a wait is an error and not a hang

struct Arguments {
  // For each phase WORDS words: a step's stage and first block, its operands, and so on until a 0.
  const u64* records;
  const Rows* reads;  // each block's, in the order of use, and ended by empty ones
  u64* arrivals;      // at barriers. It only grows, and is a multiple of their number in between.
  char* origin;       // null. From it the compiler can tell that an address is in global memory.
  int phases, reads_per_block;
  int cycles_per_kib;  // at which the blocks together keep memory just busy
  int lookahead;       // the reads that may wait in the L2 cache for room in the ring
  i64* faults[FAULTS];
};

struct Shared {
  char ring[SLOTS][TILE * PITCH];
  char scratch[SCRATCH];  // its first STAGED bytes are a prologue's result
  u64 record[WORDS];
  float exchange[2][WARPS];
  Signal full[SLOTS], empty[SLOTS];
};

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
  Turn ring;
  int exchanges = 0;

  template <class T>
  INLINE T* global(u64 address) const {
    return reinterpret_cast<T*>(arguments.origin + address);
  }
  INLINE static void sync() { sync_first_threads<THREADS>(); }

  INLINE const char* take_slot() {
    for (u32 tries = 0; !shared.full[ring.slot].is_over(ring.lap);) {
      if (++tries == PATIENCE) __trap();
    }
    return shared.ring[ring.slot];
  }
  INLINE void release_slot() {
    __syncwarp();
    if (thread() % 32 == 0) shared.empty[ring.slot].arrive();
    ring.advance();
  }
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

// Walks a block's reads. The lanes hold the next 32 to 64 of them, so none is waited for.
struct Cursor {
  const uint4* list;
  uint4 near, far;
  int at = 0;
  Rows rows;

  INLINE explicit Cursor(const Rows* reads)
      : list(reinterpret_cast<const uint4*>(reads) + threadIdx.x % 32),
        near(list[0]),
        far(list[32]) {
    take();
  }
  INLINE void advance() {
    if (++at % 32 == 0) near = far, far = list[at + 32];
    take();
  }
  INLINE void take() {
    u32 words[] = {near.x, near.y, near.z, near.w};
    EACH(i, 4) words[i] = __shfl_sync(ALL_LANES, words[i], at % 32);
    memcpy(&rows, words, sizeof rows);
  }
};

// Reads from memory are paced. Otherwise they would queue up in front of the loads that the
// computing warps are waiting for. While the ring is full, they go on into the L2 cache.
INLINE void stream_weights(const Arguments& arguments, Shared& shared) {
  Cursor copying(arguments.reads + blockIdx.x * arguments.reads_per_block), fetching = copying;
  Turn ring;
  u32 due = clock();
  for (u32 tries = 0; copying.rows.count;) {
    const u32 now = clock();
    const bool is_due = __all_sync(ALL_LANES, int(now - due) >= 0);
    const bool has_room = !copying.rows.are_weights ||
                          __all_sync(ALL_LANES, shared.empty[ring.slot].is_over(ring.lap ^ 1));
    const int ahead = fetching.at - copying.at;
    const bool fetches =
        is_due && fetching.rows.count && (ahead < arguments.lookahead || (has_room && !ahead));
    if (has_room && (ahead || fetches)) {
      if (copying.rows.are_weights) {
        copy(copying.rows, shared.ring[ring.slot], PITCH, shared.full[ring.slot]);
        ring.advance();
      }
      copying.advance();
      tries = 0;
    }
    if (fetches) {
      const Rows rows = fetching.rows;
      if (ahead || !has_room || !rows.are_weights) prefetch(rows);
      const u32 cycles = rows.count * rows.bytes * arguments.cycles_per_kib / 1024;
      due = (now - due > cycles ? now - cycles : due) + cycles;
      fetching.advance();
    } else if (is_due && now - due > 1 << 30) {
      due = now;  // before the clock wraps around
    }
    if (++tries == PATIENCE) __trap();
  }
  finish_copies();
}

// `run_steps` takes the block, whose record it works through.
template <class Steps>
INLINE void run_phases(const Arguments& arguments, Steps run_steps) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (threadIdx.x < SLOTS) {
    shared.full[threadIdx.x].init(ARRIVALS_OF_A_COPY);
    shared.empty[threadIdx.x].init(WARPS);
  }
  __syncthreads();
  if (threadIdx.x >= THREADS) return stream_weights(arguments, shared);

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
      count_and_release(arguments.arrivals);
      expected += BLOCKS;
      for (u32 tries = 0; load_and_acquire(arguments.arrivals) < expected;) {
        if (++tries == PATIENCE / 8) __trap();
      }
    }
    block.sync();
    word = records[min(phase + 1, arguments.phases - 1) * WORDS];
    run_steps(block);
  }
}
