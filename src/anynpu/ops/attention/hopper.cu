// Forward attention for Hopper. hopper.py plans the work, and its `Form` defines TYPE, PACK,
// KEY_PANELS, VALUE_PANELS, PAGE, BOX and STATISTICS.
//
// A block is persistent: it stays on its SM and works through *tiles*. A tile is 128 rows of
// queries, which are PACK heads of each of some tokens. A *step* takes 128 keys. The warps are
// specialised. One claims tiles and loads their queries, one loads keys and one values, all by TMA.
// Two warpgroups consume 64 rows each. A consumer starts this step's scores and the last step's
// values together, even if those are another tile's, so its softmax overlaps the second product.
//
// Shared memory holds *panels*: rows of 64 channels, with the 128-byte swizzle.

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int ROWS = 128, KEYS = 128, TOKENS = ROWS / PACK;
constexpr int LINE = 128, PANEL = 128 * LINE;  // bytes
constexpr int PIECES = KEYS / BOX;             // the copies of a step, each within one page
constexpr int STAGES = 2, TILE_SLOTS = 4, CONSUMER_WARPS = 8;
constexpr int OUT_PANELS = KEY_PANELS > 2 ? 1 : VALUE_PANELS;  // as many as there is room for
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f;
#define INFINITY __int_as_float(0x7f800000)
#define UNROLL _Pragma("unroll")

// ---- What the host passes ----

struct alignas(64) Tensor {
  char map[128];  // see `_encode` in hopper.py
  int entry_stride, token_stride;
};

struct Statistic {
  float* data;
  i64 entry_stride, token_stride, head_stride;
};

struct Item {
  int sequence, head, token;
};

struct Sequence {
  int entry, query_start, queries, stored_tokens, key_start;
};

struct Arguments {
  Tensor query[2], key[2], value, out;  // a third panel comes from the second tensor
  Statistic lse, maxima, totals;
  const Item* items;
  const Sequence* sequences;
  const int *key_lengths, *block_table;
  int* claimed;                 // counts items from the end of the first wave, if there are more
  i64 *bad_block, *bad_length;  // see device/faults.py
  i64 table_stride;
  int item_count, key_limit, blocks, group, before, after, from_end;
  float scale;
};

// ---- Barriers and TMA ----

__device__ u32 address(const void* shared) {
  return __cvta_generic_to_shared(shared);
}

struct Barrier {
  u64 state;

  __device__ void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(this)), "r"(count));
  }
  __device__ void arrive(bool does = true) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0;"
        "@p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(address(this)),
        "r"(u32(does))
        : "memory");
  }
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Each try sleeps for a while. Running out of them is an error, and not a hang.
  __device__ void wait(u32 phase) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 tries;"
        "mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra.uni done; mov.u32 tries, 0;"
        "again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra.uni done;"
        "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 1 << 26; @p bra.uni again; trap;"
        "done: }" ::"r"(address(this)),
        "r"(phase % 2)
        : "memory");
  }
};

// Guards SLOTS buffers, which one warp fills. `n` counts all that have passed through them.
template <int SLOTS>
struct Ring {
  Barrier full[SLOTS], empty[SLOTS];

  __device__ void init(int readers) {
    for (int slot = 0; slot < SLOTS; ++slot) full[slot].init(1), empty[slot].init(readers);
  }
  __device__ Barrier& reserve(u32 n) {
    empty[n % SLOTS].wait(n / SLOTS + 1);
    return full[n % SLOTS];
  }
  __device__ void wait(u32 n) { full[n % SLOTS].wait(n / SLOTS); }
  __device__ void release(u32 n, bool does = true) { empty[n % SLOTS].arrive(does); }
};

// Where a TMA copy begins, and how many tokens exist from there. Past those it reads zeros, and
// writes nothing. So what lies there stays out of the results: a weight of 0 would not hide a NaN.
struct Place {
  int entry, head, token, valid;
  static constexpr int FAR = 1 << 30;

  __device__ int end(const Tensor& tensor) const {
    return entry * tensor.entry_stride + (token + valid) * tensor.token_stride;
  }
  __device__ void load(void* to, const Tensor* parts, int panel, Barrier& loaded) const {
    const Tensor& from = parts[panel / 2];
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(address(to)),
        "l"(from.map), "r"(panel % 2 * 64), "r"(head), "r"(FAR - valid), "r"(end(from)), "r"(FAR),
        "r"(address(&loaded))
        : "memory");
  }
  __device__ void store(const void* from, const Tensor& to, int panel) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
        "cp.async.bulk.commit_group;" ::"r"(address(from)),
        "l"(to.map), "r"(panel * 64), "r"(head), "r"(FAR - valid), "r"(end(to)), "r"(FAR)
        : "memory");
  }
};

// Tokens count from the tile's first. Token i sees key j if lowest <= j - i <= highest.
struct Tile {
  int steps;  // 0 if there is no more work
  int sequence, entry, head, token, queries, stored_tokens;
  int key_start, first_key, end_key, lowest, highest;
};

struct Shared {
  char query[KEY_PANELS][PANEL];
  char key[STAGES][KEY_PANELS][PANEL];
  char value[STAGES][VALUE_PANELS][PANEL];
  char out[CONSUMER_WARPS][OUT_PANELS][16 * LINE];
  Tile tile[TILE_SLOTS];
  Ring<1> queries;
  Ring<STAGES> keys, values;
  Ring<TILE_SLOTS> tiles;
  Barrier wants_tile;
};
static_assert(sizeof(Shared) <= 227 * 1024);

// ---- Producers ----

__device__ void report(i64* fault, int value, int limit) {
  fault[0] = value, fault[1] = limit;
}

__device__ Tile tile_of(const Arguments& args, Item item) {
  const Sequence sequence = args.sequences[item.sequence];
  const int length = args.key_lengths[item.sequence], keys = min(max(length, 0), args.key_limit);
  if (keys != length) report(args.bad_length, length, args.key_limit);
  const int diagonal = item.token + (args.from_end ? keys - sequence.queries : 0);
  Tile tile;
  tile.sequence = item.sequence, tile.entry = sequence.entry, tile.head = item.head;
  tile.token = sequence.query_start + item.token, tile.key_start = sequence.key_start;
  tile.queries = sequence.queries - item.token;
  tile.stored_tokens = sequence.stored_tokens - item.token;
  tile.lowest = max(diagonal - args.before, -TOKENS), tile.highest = diagonal + args.after;
  tile.first_key = PAGE ? max(tile.lowest, 0) / BOX * BOX : max(tile.lowest, 0);
  const int end_key = tile.queries > 0 ? min(tile.highest + min(tile.queries, TOKENS), keys) : 0;
  tile.end_key = max(end_key, tile.first_key);
  // A tile that sees nothing takes one step, in which all is masked.
  tile.steps = max((tile.end_key - tile.first_key + KEYS - 1) / KEYS, 1);
  return tile;
}

__device__ void schedule(const Arguments& args, Shared& shared) {
  for (u32 n = 0, item = blockIdx.x;; ++n) {
    const Tile tile = item < args.item_count ? tile_of(args, args.items[item]) : Tile{};
    Barrier& published = shared.tiles.reserve(n);
    shared.tile[n % TILE_SLOTS] = tile;
    published.arrive();
    if (!tile.steps) return;

    const Place place{tile.entry, tile.head, tile.token, tile.queries};
    Barrier& loaded = shared.queries.reserve(n);
    loaded.expect(KEY_PANELS * PANEL);
    for (int panel = 0; panel < KEY_PANELS; ++panel) {
      place.load(shared.query[panel], args.query, panel, loaded);
    }
    shared.wants_tile.wait(n);
    item = args.claimed ? gridDim.x + atomicAdd(args.claimed, 1) : args.item_count;
  }
}

__device__ Place place_of(const Arguments& args, const Tile& tile, int key) {
  const int head = tile.head / args.group, valid = min(tile.end_key - key, BOX);
  if (valid <= 0) return {};
#if PAGE
  const int block = args.block_table[tile.sequence * args.table_stride + key / PAGE];
  if (u32(block) < args.blocks) return {block, head, key % PAGE, valid};
  report(args.bad_block, block, args.blocks);
  return {};
#else
  return {tile.entry, head, tile.key_start + key, valid};
#endif
}

// Each of PIECES lanes copies its own part of every step.
template <bool ARE_KEYS, int PANELS>
__device__ void load(const Arguments& args, Shared& shared, char (*stages)[PANELS][PANEL]) {
  const int piece = PIECES > 1 ? threadIdx.x % 32 : 0;
  Ring<STAGES>& ring = ARE_KEYS ? shared.keys : shared.values;
  for (u32 n = 0, count = 0;; ++n) {
    shared.tiles.wait(n);
    const Tile& tile = shared.tile[n % TILE_SLOTS];
    if (!tile.steps) return;
    _Pragma("unroll 1") for (int step = 0; step < tile.steps; ++step, ++count) {
      // The later a tile is claimed, the more evenly the blocks finish.
      if (ARE_KEYS) shared.wants_tile.arrive(!piece && step == tile.steps - 1);
      const Place place = place_of(args, tile, tile.first_key + step * KEYS + piece * BOX);
      Barrier& loaded = ring.reserve(count);
      if (!piece) loaded.expect(PANELS * PANEL);
      for (int panel = 0; panel < PANELS; ++panel) {
        char* to = stages[count % STAGES][panel] + piece * BOX * LINE;
        place.load(to, ARE_KEYS ? args.key : &args.value, panel, loaded);
      }
    }
    shared.tiles.release(n);
  }
}

// ---- wgmma ----

// Describes a matrix of panels. Eight rows take 1,024 bytes, and are swizzled.
__device__ u64 matrix(const void* panels, int offset) {
  const u32 low = (address(panels) / 16 | PANEL / 16 << 16) + offset / 16;
  return 1ull << 62 | 1024ull / 16 << 32 | low;
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(adds)), "n"(TRANSPOSED)
#define FIRST_32                                                                           \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
  "%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_32                                                                           \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52," \
  "%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(N, ADDS)                   \
  "{ .reg .pred p; setp.ne.u32 p, " ADDS \
  ", 0;"                                 \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE

// Starts the product of 64 x 16 in registers with 16 x 2N in shared memory. A thread's sum i is in
// its row i / 2 % 2 of two, and in column i / 4 * 8 + lane % 4 * 2 + i % 2.
template <int TRANSPOSED, int N>
__device__ void multiply(float (&sums)[N], const u32* a, u64 b, bool adds) {
  if constexpr (N == 32) {
    asm volatile(WGMMA(64, "%37") "{" FIRST_32 "}, {%32,%33,%34,%35}, %36, p, 1, 1, %38; }"
                 : SUMS_16(0), SUMS_16(16)
                 : FACTORS);
  } else {
    asm volatile(WGMMA(128, "%69") "{" FIRST_32 NEXT_32 "}, {%64,%65,%66,%67}, %68, p, 1, 1, %70; }"
                 : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
                 : FACTORS);
  }
}

// The compiler does not know when wgmma uses its registers. It moves no access to them past this.
template <int N>
__device__ void pin(float (&values)[N]) {
  UNROLL for (float& each : values) asm volatile("" : "+f"(each)::"memory");
}

template <int PENDING, int N>
__device__ void await(float (&sums)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(sums);
}

// ---- Consumers ----

__device__ float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ u32 pair(float low, float high) {
  u32 both;
  asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

// Softmax so far, for a thread's two rows. The four threads of a row each have part of its total.
struct Softmax {
  float largest[2] = {-INFINITY, -INFINITY};  // unscaled
  float base[2] = {-3e38f, -3e38f};           // a weight is 2 ** (scaled score - base)
  float total[2] = {0, 0};
};

// A base rises only once a weight would pass 2 ** SLACK, so most steps have nothing to rescale.
constexpr float SLACK = 8;

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int warp, lane = threadIdx.x % 32;
  u32 n = 0, count = 0;               // tiles and steps so far
  int steps, first_whole, end_whole;  // the steps in that range need no mask
  u32 query[16 * KEY_PANELS], weights[32];
  float scores[64], out[32 * VALUE_PANELS] = {}, shrink[2];
  bool shrinks;
  Softmax softmax;

  __device__ const Tile& tile(u32 n) const { return shared.tile[n % TILE_SLOTS]; }
  __device__ int row(int half) const { return warp * 16 + half * 8 + lane / 4; }
  // What a lane gives ldmatrix or stmatrix, for the k-th 16 channels of 16 rows.
  __device__ u32 swizzled(const char* rows, int k) const {
    return address(rows) + lane % 16 * LINE + ((k % 4 * 2 + lane / 16) ^ lane % 8) * 16;
  }

  __device__ bool begin_tile() {
    shared.tiles.wait(n);
    const Tile& own = tile(n);
    // A shuffle tells the compiler that a value is the same in every lane.
    steps = __shfl_sync(~0u, own.steps, 0);
    if (!steps) return false;
    first_whole = __shfl_sync(~0u, (own.lowest + TOKENS - own.first_key + KEYS - 2) / KEYS, 0);
    end_whole = __shfl_sync(~0u, (min(own.highest + 1, own.end_key) - own.first_key) / KEYS, 0);
    shared.queries.wait(n);
    UNROLL for (int k = 0; k < 4 * KEY_PANELS; ++k) {
      u32* four = query + 4 * k;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                   : "r"(swizzled(shared.query[k / 4] + warp * 16 * LINE, k))
                   : "memory");
    }
    return true;
  }

  __device__ void multiply_keys() {
    shared.keys.wait(count);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int k = 0; k < 4 * KEY_PANELS; ++k) {
      const u64 keys = matrix(shared.key[count % STAGES], k / 4 * PANEL + k % 4 * 32);
      multiply<0>(scores, query + 4 * k, keys, k > 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  __device__ void multiply_values() {
    shared.values.wait(count - 1);
    pin(out);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int k = 0; k < KEYS / 16; ++k) {
      const u64 values = matrix(shared.value[(count - 1) % STAGES], k * 16 * LINE);
      multiply<1>(out, weights + 4 * k, values, true);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  __device__ void mask(int step) {
    if (step >= first_whole && step < end_whole) return;
    const Tile& own = tile(n);
    const int key = own.first_key + step * KEYS + lane % 4 * 2;
    UNROLL for (int i = 0; i < 64; ++i) {
      const int last = min(own.highest + row(i / 2 % 2) / PACK, own.end_key - 1);
      if (i / 4 * 8 + i % 2 > last - key) scores[i] = -INFINITY;
    }
    if (step >= first_whole) return;
    UNROLL for (int i = 0; i < 64; ++i) {
      if (i / 4 * 8 + i % 2 < own.lowest + row(i / 2 % 2) / PACK - key) scores[i] = -INFINITY;
    }
  }

  // Turns the scores into weights, in place.
  __device__ void weigh(int step) {
    shared.keys.release(count, !lane);
    if (!step) shared.queries.release(n, !lane);
    mask(step);
    auto& [largest, base, total] = softmax;
    const float scale = args.scale * LOG2_E;
    UNROLL for (int i = 0; i < 64; ++i) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], scores[i]);
    UNROLL for (float& each : largest) {
      each = fmaxf(each, __shfl_xor_sync(~0u, each, 1));
      each = fmaxf(each, __shfl_xor_sync(~0u, each, 2));
    }
    const float growth = fmaxf(largest[0] * scale - base[0], largest[1] * scale - base[1]);
    shrinks = __any_sync(~0u, growth > SLACK);
    UNROLL for (int half = 0; half < 2; ++half) {
      const float next = shrinks ? fmaxf(base[half], largest[half] * scale) : base[half];
      shrink[half] = power_of_2(base[half] - next);
      base[half] = next, total[half] *= shrink[half];
    }
    UNROLL for (int i = 0; i < 64; ++i) {
      scores[i] = power_of_2(fmaf(scores[i], scale, -base[i / 2 % 2]));
      total[i / 2 % 2] += scores[i];
    }
    pin(scores);
  }

  __device__ void end_step() {
    UNROLL for (int i = 0; i < 32; ++i) weights[i] = pair(scores[2 * i], scores[2 * i + 1]);
    UNROLL for (u32& each : weights) asm volatile("" : "+r"(each)::"memory");
    ++count;
  }

  __device__ void overlapped_step(int step) {
    multiply_keys();
    multiply_values();
    await<1>(scores);
    weigh(step);
    // This returns at once. Its branch keeps ptxas from moving the next wait ahead of softmax.
    shared.values.wait(count - 1);
    await<0>(out);
    shared.values.release(count - 1, !lane);
    if (step && shrinks) {
      UNROLL for (int i = 0; i < 32 * VALUE_PANELS; ++i) out[i] *= shrink[i / 2 % 2];
    }
    end_step();
  }

  // Writes the statistics of one of the thread's rows. Returns what to multiply its sums by.
  __device__ float end_row(const Tile& own, const Softmax& done, int half) {
    float total = done.total[half];
    total += __shfl_xor_sync(~0u, total, 1);
    total += __shfl_xor_sync(~0u, total, 2);
    const int token = row(half) / PACK, head = own.head + row(half) % PACK;
    const bool sees = token < own.queries && total != 0;
    const auto write = [&](const Statistic& to, float value) {
      const i64 at = own.entry * to.entry_stride + (own.token + token) * to.token_stride;
      if (to.data) to.data[at + head * to.head_stride] = value;
    };
    if (STATISTICS && lane % 4 == 0 && token < own.stored_tokens) {
      const float largest = done.largest[half] * args.scale, base = done.base[half];
      write(args.lse, sees ? (base + __log2f(total)) * LN_2 : INFINITY);
      write(args.maxima, sees ? largest : -INFINITY);
      write(args.totals, sees ? total * power_of_2(fmaf(-largest, LOG2_E, base)) : 0);
    }
    return sees ? __fdividef(1, total) : 0;
  }

  // Writes the results of tile `n - 1`, and clears `out`. Each warp stores its own 16 rows.
  __device__ void end_tile(const Softmax& done) {
    const Tile& own = tile(n - 1);
    const float inverse[2] = {end_row(own, done, 0), end_row(own, done, 1)};
    const int token = warp * 16 / PACK;
    const Place place{own.entry, own.head, own.token + token, own.stored_tokens - token};
    UNROLL for (int first = 0; first < VALUE_PANELS; first += OUT_PANELS) {
      asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
      __syncwarp();
      UNROLL for (int k = 0; k < 4 * OUT_PANELS; ++k) {
        const auto two = [&](int j) {
          const float* sums = out + first * 32 + k * 8 + j * 2;
          return pair(sums[0] * inverse[j % 2], sums[1] * inverse[j % 2]);
        };
        const u32 to = swizzled(shared.out[warp][k / 4], k);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                     "r"(two(0)), "r"(two(1)), "r"(two(2)), "r"(two(3))
                     : "memory");
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      UNROLL for (int panel = 0; panel < OUT_PANELS; ++panel) {
        if (!lane) place.store(shared.out[warp][panel], args.out, first + panel);
      }
    }
    shared.tiles.release(n - 1);  // every lane has read it
    UNROLL for (float& each : out) each = 0;
  }

  __device__ void run() {
    begin_tile();  // every block has one
    multiply_keys();
    await<0>(scores);
    weigh(0);
    end_step();
    while (true) {
      for (int step = 1; step < steps; ++step) overlapped_step(step);
      ++n;
      if (!begin_tile()) break;
      const Softmax done = softmax;
      softmax = {};
      overlapped_step(0);
      end_tile(done);
    }
    multiply_values();
    await<0>(out);
    end_tile(softmax);
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
};

extern "C" __global__ __launch_bounds__(384, 1) void hopper_attention(
    const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (!threadIdx.x) {
    shared.queries.init(CONSUMER_WARPS);
    shared.keys.init(CONSUMER_WARPS);
    shared.values.init(CONSUMER_WARPS);
    shared.tiles.init(32 * CONSUMER_WARPS + 2 * PIECES);
    shared.wants_tile.init(1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0 && !lane) schedule(args, shared);
    if (warp == 1 && lane < PIECES) load<true>(args, shared, shared.key);
    if (warp == 2 && lane < PIECES) load<false>(args, shared, shared.value);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Consumer{args, shared, warp - 4}.run();
  }
}
