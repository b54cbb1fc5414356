// Multiplies up to 32 rows by the weights that pass through the ring.
//
// A *pass* takes up to TILES tiles of each of WEIGHTS weights, through all of their DEPTH bytes.
// Its slots come by chunk, then by tile, and then by weights: see tables.py. The warps share out
// each chunk's depth, and add up their parts in a fixed order.
//
// A lane's 16 bytes feed two `mma` as they lie. That permutes the depth, in both operands alike.
template <class T, class Sum, int ROWS, int DEPTH, int WEIGHTS, int TILES>
struct Product {
  static constexpr int PARTS = ROWS > 16 ? WARPS / 2 : WARPS;  // a warp takes at most 16 rows
  static constexpr int BANDS = ROWS > 8 ? 2 : 1;               // of 8 rows, in a warp
  static constexpr int STEPS = CHUNK / PARTS / 64;
  static constexpr int CHUNKS = parts_of(DEPTH, CHUNK);
  static constexpr int COLUMNS = TILES * TILE;

  using Parts = Sum[PARTS][WEIGHTS][ROWS][COLUMNS | 8];
  static_assert(STAGED + sizeof(Parts) <= SCRATCH);

  struct Chunk {
    uint4 bands[STEPS][2];
  };

  INLINE static Parts& parts(Block& block) {
    return *reinterpret_cast<Parts*>(block.shared.scratch + STAGED);
  }
  INLINE static int own_part() { return thread() / 32 % PARTS; }
  INLINE static int own_row() { return thread() / 32 / PARTS * 16 + thread() % 32 / 4; }
  INLINE static int own_byte(int step) {
    return (step * PARTS + own_part()) * 64 + thread() % 4 * 16;
  }
  INLINE static bool exists(int chunk, int step) {
    return DEPTH % CHUNK == 0 || chunk * CHUNK + own_byte(step) < DEPTH;
  }

  INLINE static Chunk load(const char* rows, i64 stride, int chunk) {
    Chunk x = {};
    EACH(step, STEPS) EACH(band, BANDS) {
      const int row = own_row() + band * 8;
      if (row < ROWS && exists(chunk, step)) {
        const char* from = rows + row * stride + chunk * CHUNK + own_byte(step);
        x.bands[step][band] = *reinterpret_cast<const uint4*>(from);
      }
    }
    return x;
  }

  INLINE static void add_slot(Block& block, const Chunk& x, int chunk, Sum (&sums)[4]) {
    const char* slot = block.take_slot() + thread() % 32 / 4 * PITCH;
    uint4 weights[STEPS] = {};
    EACH(step, STEPS) {
      if (!exists(chunk, step)) continue;
      weights[step] = *reinterpret_cast<const uint4*>(slot + own_byte(step));
    }
    Sum others[4] = {};  // a second chain, so that each `mma` waits for fewer
    u32 loaded = 0;
    EACH(step, STEPS) {
      const uint4 top = x.bands[step][0], bottom = x.bands[step][1], w = weights[step];
      mma(T(), sums, {top.x, bottom.x, top.y, bottom.y}, w.x, w.y);
      mma(T(), others, {top.z, bottom.z, top.w, bottom.w}, w.z, w.w);
      loaded ^= w.x;
    }
    block.release_slot(loaded);
    EACH(i, 4) sums[i] += others[i];
  }

  // `stride` is in bytes. The pass has `columns` columns, or COLUMNS if that is fewer.
  INLINE static void multiply(Block& block, const char* rows, i64 stride, int columns) {
    Sum sums[TILES][WEIGHTS][4] = {};
    Chunk next = load(rows, stride, 0);
    _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const Chunk x = next;
      if (chunk + 1 < CHUNKS) next = load(rows, stride, chunk + 1);
      EACH(tile, TILES) {
        if (tile * TILE >= columns) break;
        EACH(weights, WEIGHTS) add_slot(block, x, chunk, sums[tile][weights]);
      }
    }
    block.sync();  // the last pass's parts have been read
    EACH(tile, TILES) EACH(weights, WEIGHTS) EACH(band, BANDS) {
      const int row = own_row() + band * 8, column = tile * TILE + thread() % 4 * 2;
      if (row >= ROWS) break;
      EACH(i, 2)
      parts(block)[own_part()][weights][row][column + i] = sums[tile][weights][band * 2 + i];
    }
    block.sync();
  }

  // A thread's element of the epilogue, in the pass that begins at the column `first`.
  INLINE static Spot spot(u32 first, u32 end, int turn) {
    const u32 element = turn * THREADS + thread();
    const u32 row = element / COLUMNS, column = first + element % COLUMNS;
    return {min(row, ROWS - 1u), min(column, end - 1), row < ROWS && column < end};
  }

  INLINE static Sum sum(Block& block, int weights, Spot at, u32 first) {
    Sum total = 0;
    EACH(part, PARTS) total += parts(block)[part][weights][at.row][at.vector - first];
    return total;
  }
};
