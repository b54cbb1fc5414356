// Attention of a few queries. `A` has the fields of form.Attention, in capitals.
//
// A block takes an *item*: up to 8 queries that share a key head, and one split of its keys. Its
// warps take turns at 16 keys, which go from memory straight into the registers of `mma`. The
// second product is transposed, so that the first one's results are its operand as they lie.

struct AttentionOperands {
  const void *query, *key, *value;
  void* out;
  const void* bias;
  const int *table, *lengths;
  float* logarithms;
  i64 *bad_block, *bad_length;
};

template <class A>
struct Attention {
  using T = typename A::Type;
  static constexpr int GROUP = A::HEADS / A::KEY_HEADS * A::QUERIES;
  static constexpr int PACKS = parts_of(GROUP, 8), ROWS = GROUP < 8 ? GROUP : 8;
  static constexpr int KEY_STEPS = parts_of(A::KEY_SIZE, 32);
  static constexpr int VALUE_STEPS = parts_of(A::VALUE_SIZE, 64);
  // As many groups of 16 keys as a warp has registers for.
  static constexpr int GROUPS = KEY_STEPS + 2 * VALUE_STEPS <= 4 ? 2 : 1;
  // The logarithm of no weight. It is finite, so that two of them can be subtracted.
  static constexpr float NOTHING = -3.4028235e38f;

  struct Partials {
    float out[WARPS][ROWS][VALUE_STEPS * 64 + 4];
    float top[WARPS][ROWS], total[WARPS][ROWS];
  };
  static_assert(sizeof(Partials) <= SCRATCH);

  struct Item {
    int sequence, key_head, pack, split;

    INLINE bool has(int row) const { return row < ROWS && pack * 8 + row < GROUP; }
    INLINE int head(int row) const { return (key_head * GROUP + pack * 8 + row) / A::QUERIES; }
    INLINE int query(int row) const { return (pack * 8 + row) % A::QUERIES; }
    INLINE i64 offset(int row, i64 sequences, i64 heads, i64 queries) const {
      return sequence * sequences + head(row) * heads + query(row) * queries;
    }
  };

  // A lane's part of 16 keys. It has the scores and the values of the keys `own_key(0 to 3)`.
  struct Keys {
    uint4 keys[2][KEY_STEPS], values[4][VALUE_STEPS];
    T bias[4];
  };

  // Of one warp's keys.
  struct Softmax {
    float top = -INFINITE, total = 0;   // of the query `lane_row()`
    float out[VALUE_STEPS][4][4] = {};  // 8 channels of a step, of the queries `own_query(0 and 1)`
  };

  INLINE static int lane_row() { return thread() % 32 / 4; }
  INLINE static int own_query(int i) { return thread() % 4 * 2 + i; }
  INLINE static int own_key(int i) { return i / 2 * 8 + thread() % 4 * 2 + i % 2; }

  INLINE static int length_of(const AttentionOperands& given, int sequence) {
    if constexpr (!A::PAGE) return A::KEYS;
    const int length = given.lengths[sequence], kept = min(max(length, 0), A::KEYS);
    if (kept != length) report(given.bad_length, length, A::KEYS);
    return kept;
  }

  INLINE static Keys load(const AttentionOperands& given, Item item, int first, int end) {
    Keys loaded = {};
    if (first >= end) return loaded;
    i64 entry = item.sequence, start = first;
    if constexpr (A::PAGE > 0) {
      const int block =
          given.table[entry * A::TABLE_STRIDE_0 + first / A::PAGE * A::TABLE_STRIDE_1];
      entry = checked(block, A::POOL, false, given.bad_block), start = first % A::PAGE;
    }
    const T* keys = static_cast<const T*>(given.key) + entry * A::KEY_STRIDE_0 +
                    item.key_head * A::KEY_STRIDE_1 + start * A::KEY_STRIDE_2;
    const T* values = static_cast<const T*>(given.value) + entry * A::VALUE_STRIDE_0 +
                      item.key_head * A::VALUE_STRIDE_1 + start * A::VALUE_STRIDE_2;
    EACH(half, 2) EACH(step, KEY_STEPS) {
      const int key = half * 8 + lane_row(), channel = step * 32 + thread() % 4 * 8;
      if (first + key < end && channel < A::KEY_SIZE) {
        loaded.keys[half][step] = load_once(keys + key * A::KEY_STRIDE_2 + channel);
      }
    }
    EACH(i, 4) {
      if (first + own_key(i) >= end) break;
      EACH(step, VALUE_STEPS) {
        const int channel = step * 64 + lane_row() * 8;
        if (channel >= A::VALUE_SIZE) break;
        loaded.values[i][step] = load_once(values + own_key(i) * A::VALUE_STRIDE_2 + channel);
      }
      if (A::HAS_BIAS && item.has(lane_row())) {
        const i64 at =
            item.offset(lane_row(), A::BIAS_STRIDE_0, A::BIAS_STRIDE_1, A::BIAS_STRIDE_2);
        loaded.bias[i] =
            static_cast<const T*>(given.bias)[at + (first + own_key(i)) * A::BIAS_STRIDE_3];
      }
    }
    return loaded;
  }

  INLINE static u32 pair(float low, float high) {
    return as<T>(low).bits | u32(as<T>(high).bits) << 16;
  }
  // One channel of two keys.
  INLINE static u32 pair(uint4 first, uint4 second, int channel) {
    const u32 a[] = {first.x, first.y, first.z, first.w},
              b[] = {second.x, second.y, second.z, second.w};
    return __byte_perm(a[channel / 2], b[channel / 2], channel % 2 ? 0x7632 : 0x5410);
  }

  INLINE static void add(Softmax& own, const uint4 (&query)[KEY_STEPS], const Keys& loaded,
                         int count) {
    float scores[4], top = own.top;
    EACH(half, 2) {
      float sums[4] = {};
      EACH(step, KEY_STEPS) {
        const uint4 q = query[step], k = loaded.keys[half][step];
        mma(T(), sums, {q.x, 0, q.y, 0}, k.x, k.y);
        mma(T(), sums, {q.z, 0, q.w, 0}, k.z, k.w);
      }
      EACH(i, 2) scores[half * 2 + i] = sums[i];
    }
    EACH(i, 4) {
      scores[i] = own_key(i) < count ? scores[i] * A::scale() + widen(loaded.bias[i]) : -INFINITE;
      top = fmaxf(top, scores[i]);
    }
    EACH(bit, 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1 << bit));
    const float base = top == -INFINITE ? 0 : top, shrink = __expf(own.top - base);
    own.top = top, own.total *= shrink;
    EACH(i, 4) own.total += scores[i] = __expf(scores[i] - base);
    const float shrinks[] = {__shfl_sync(ALL_LANES, shrink, own_query(0) * 4),
                             __shfl_sync(ALL_LANES, shrink, own_query(1) * 4)};
    EACH(step, VALUE_STEPS) EACH(word, 4) {
      auto of_keys = [&](int first, int odd) {
        return pair(loaded.values[first][step], loaded.values[first + 1][step], word * 2 + odd);
      };
      EACH(i, 4) own.out[step][word][i] *= shrinks[i % 2];
      mma(T(), own.out[step][word], {of_keys(0, 0), of_keys(0, 1), of_keys(2, 0), of_keys(2, 1)},
          pair(scores[0], scores[1]), pair(scores[2], scores[3]));
    }
  }

  INLINE static Softmax attend(const AttentionOperands& given, Item item) {
    uint4 query[KEY_STEPS] = {};
    EACH(step, KEY_STEPS) {
      const int channel = step * 32 + thread() % 4 * 8;
      if (!item.has(lane_row()) || channel >= A::KEY_SIZE) break;
      const i64 at =
          item.offset(lane_row(), A::QUERY_STRIDE_0, A::QUERY_STRIDE_1, A::QUERY_STRIDE_2);
      query[step] =
          *reinterpret_cast<const uint4*>(static_cast<const T*>(given.query) + at + channel);
    }
    const int length = length_of(given, item.sequence);
    const int share = parts_of(length, 16 * A::SPLITS) * 16;
    const int end = min((item.split + 1) * share, length);
    Softmax own;
    int first = item.split * share + thread() / 32 * 16;
    _Pragma("unroll 1") for (; first < end; first += GROUPS * WARPS * 16) {
      Keys loaded[GROUPS];
      EACH(group, GROUPS) loaded[group] = load(given, item, first + group * WARPS * 16, end);
      EACH(group, GROUPS) add(own, query, loaded[group], end - first - group * WARPS * 16);
    }
    EACH(bit, 2) own.total += __shfl_xor_sync(ALL_LANES, own.total, 1 << bit);
    return own;
  }

  INLINE static void merge(const AttentionOperands& given, Item item, const Partials& partials) {
    UNROLL for (int first = 0; first < ROWS * A::VALUE_SIZE; first += THREADS) {
      const int row = (first + thread()) / A::VALUE_SIZE;
      const int channel = (first + thread()) % A::VALUE_SIZE;
      if (!item.has(row)) break;
      float top = NOTHING, total = 0, out = 0;
      EACH(warp, WARPS) top = fmaxf(top, partials.top[warp][row]);
      EACH(warp, WARPS) {
        const float weight = __expf(partials.top[warp][row] - top);
        total += weight * partials.total[warp][row];
        out += weight * partials.out[warp][row][channel];
      }
      out = total == 0 ? 0 : out / total;
      const i64 at = item.offset(row, A::OUT_STRIDE_0, A::OUT_STRIDE_1, A::OUT_STRIDE_2);
      if constexpr (A::SPLITS == 1) {
        static_cast<T*>(given.out)[at + channel] = as<T>(out);
      } else {
        const int query = (item.split * A::SEQUENCES * A::OUT_STRIDE_0 + at) / A::VALUE_SIZE;
        static_cast<float*>(given.out)[query * A::VALUE_SIZE + channel] = out;
        if (channel == 0) given.logarithms[query] = total == 0 ? NOTHING : top + logf(total);
      }
    }
  }

  INLINE static void run(Block& block, u32 rank, const AttentionOperands& given) {
    Partials& partials = *reinterpret_cast<Partials*>(block.shared.scratch);
    const int warp = thread() / 32, row = lane_row();
    for (int at = rank; at < A::SEQUENCES * A::KEY_HEADS * PACKS * A::SPLITS; at += BLOCKS) {
      const int pack = at / A::SPLITS, head = pack / PACKS;
      const Item item{head / A::KEY_HEADS, head % A::KEY_HEADS, pack % PACKS, at % A::SPLITS};
      const Softmax own = attend(given, item);
      block.sync();  // what was in the scratch memory has been read
      EACH(step, VALUE_STEPS) EACH(word, 4) EACH(i, 4) {
        const int channel = step * 64 + row * 8 + word * 2 + i / 2, query = own_query(i % 2);
        if (query < ROWS) partials.out[warp][query][channel] = own.out[step][word][i];
      }
      if (row < ROWS && thread() % 4 == 0) {
        partials.top[warp][row] = own.top, partials.total[warp][row] = own.total;
      }
      block.sync();
      merge(given, item, partials);
    }
  }
};
