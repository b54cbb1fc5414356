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
    uint4 operands[STEPS][BANDS];
  };

  struct Lane {
    u32 id;

    INLINE int part() const { return id / 32 % PARTS; }
    INLINE int row() const { return id / 32 / PARTS * 16 + id % 32 / 4; }
    INLINE int byte(int step) const { return part() * 64 + id % 4 * 16 + step * PARTS * 64; }
    INLINE bool has(int chunk, int step) const {
      return DEPTH % CHUNK == 0 || chunk * CHUNK + byte(step) < DEPTH;
    }
  };

  INLINE static Parts& parts(Block& block) {
    return *reinterpret_cast<Parts*>(block.shared.scratch + STAGED);
  }

  INLINE static Chunk load(Lane own, const char* rows, i64 stride, int chunk) {
    Chunk x = {};
    EACH(step, STEPS) EACH(band, BANDS) {
      const int row = own.row() + band * 8;
      if (row < ROWS && own.has(chunk, step)) {
        const char* from = rows + row * stride + chunk * CHUNK + own.byte(step);
        x.operands[step][band] = *reinterpret_cast<const uint4*>(from);
      }
    }
    return x;
  }
  // As operands of `mma`. With one band, their lower rows are the upper ones at another depth.
  // Without `zero`, the compiler would move the words together again for every slot.
  INLINE static Chunk arranged(const Chunk& loaded, u32 zero) {
    auto of = [&](u32 a, u32 b, u32 c, u32 d) {
      return uint4{a | zero, b | zero, c | zero, d | zero};
    };
    Chunk x;
    EACH(step, STEPS) {
      const uint4 top = loaded.operands[step][0], bottom = loaded.operands[step][BANDS - 1];
      if constexpr (BANDS == 1) {
        x.operands[step][0] = of(top.x, top.z, top.y, top.w);
      } else {
        x.operands[step][0] = of(top.x, bottom.x, top.y, bottom.y);
        x.operands[step][1] = of(top.z, bottom.z, top.w, bottom.w);
      }
    }
    return x;
  }

  INLINE static void add_slot(Block& block, Lane own, const Chunk& x, int chunk,
                              Sum (&sums)[2 * BANDS]) {
    const char* slot = block.take_slot() + (own.id % 32 / 4 * PITCH + own.byte(0));
    uint4 weights[STEPS] = {};
    EACH(step, STEPS) {
      if (!own.has(chunk, step)) continue;
      weights[step] = *reinterpret_cast<const uint4*>(slot + step * PARTS * 64);
    }
    Sum first[4] = {}, second[4] = {};
    u32 loaded = 0;
    EACH(step, STEPS) {
      mma(T(), first, x.operands[step][0], weights[step].x, weights[step].y);
      mma(T(), second, x.operands[step][BANDS - 1], weights[step].z, weights[step].w);
      loaded ^= weights[step].x;
    }
    block.release_slot(loaded, own.id == 0);
    EACH(i, 2 * BANDS) sums[i] += first[i] + second[BANDS == 1 ? i + 2 : i];
  }

  // `stride` is in bytes. The pass has `columns` columns, or COLUMNS if that is fewer.
  INLINE static void multiply(Block& block, const char* rows, i64 stride, int columns) {
    const Lane own{thread()};
    Sum sums[TILES][WEIGHTS][2 * BANDS] = {};
    Chunk next = load(own, rows, stride, 0);
    _Pragma("unroll 1") for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const Chunk x = arranged(next, block.zero);
      if (chunk + 1 < CHUNKS) next = load(own, rows, stride, chunk + 1);
      EACH(tile, TILES) {
        if (tile * TILE >= columns) break;
        EACH(weights, WEIGHTS) add_slot(block, own, x, chunk, sums[tile][weights]);
      }
    }
    block.sync();  // the last pass's parts have been read
    EACH(tile, TILES) EACH(weights, WEIGHTS) EACH(band, BANDS) {
      const int row = own.row() + band * 8, column = tile * TILE + own.id % 4 * 2;
      if (row >= ROWS) break;
      EACH(i, 2)
      parts(block)[own.part()][weights][row][column + i] = sums[tile][weights][band * 2 + i];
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
