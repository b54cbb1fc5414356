// Attention of a few queries. `A` has the fields of form.Attention, in capitals.
//
// A block takes an *item*: up to 8 queries that share a key head, and one split of its keys. Its
// warps take turns at 16 keys, which go from memory straight into their registers.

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
  using Warp = WarpAttention<T, T, A::KEY_SIZE, A::VALUE_SIZE>;
  static constexpr int GROUP = A::HEADS / A::KEY_HEADS * A::QUERIES;
  static constexpr int PACKS = parts_of(GROUP, 8), ROWS = GROUP < 8 ? GROUP : 8;
  // As many times 16 keys as a warp has registers for.
  static constexpr int GROUPS = Warp::PIECES <= 8 ? 2 : 1;
  // form.NO_WEIGHT. It is finite, so that two of them can be subtracted.
  static constexpr float NOTHING = -3.4028235e38f;

  struct Partials {
    float out[WARPS][ROWS][A::VALUE_SIZE + 4];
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
    INLINE int among_splits(int row) const {
      return ((split * A::SEQUENCES + sequence) * A::HEADS + head(row)) * A::QUERIES + query(row);
    }
  };

  struct Keys {
    uint4 pieces[Warp::PIECES];
    T bias[4];
  };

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
    EACH(i, Warp::PIECES) {
      const auto piece = Warp::piece(i);
      const T* row = piece.is_value ? values + piece.key * A::VALUE_STRIDE_2
                                    : keys + piece.key * A::KEY_STRIDE_2;
      if (piece.exists(end - first)) loaded.pieces[i] = load_once(row + piece.channel);
    }
    if (A::HAS_BIAS && item.has(Warp::row())) {
      const T* bias =
          static_cast<const T*>(given.bias) +
          item.offset(Warp::row(), A::BIAS_STRIDE_0, A::BIAS_STRIDE_1, A::BIAS_STRIDE_2);
      EACH(i, 4) loaded.bias[i] = bias[min(first + Warp::own_key(i), end - 1) * A::BIAS_STRIDE_3];
    }
    return loaded;
  }

  INLINE static Warp attend(const AttentionOperands& given, Item item, int length, int splits) {
    Warp own;
    const T* query =
        static_cast<const T*>(given.query) +
        item.offset(Warp::row(), A::QUERY_STRIDE_0, A::QUERY_STRIDE_1, A::QUERY_STRIDE_2);
    EACH(step, Warp::KEY_STEPS) {
      const bool exists = item.has(Warp::row()) && Warp::key_channel(step) < A::KEY_SIZE;
      Vector<T, 8> loaded = {};
      if (exists) loaded = *reinterpret_cast<const Vector<T, 8>*>(query + Warp::key_channel(step));
      EACH(pair, 4) own.queries[step][pair] = loaded.words[pair];
    }
    const int share = parts_of(length, 16 * splits) * 16;
    const int end = min((item.split + 1) * share, length);
    int first = item.split * share + thread() / 32 * 16;
    _Pragma("unroll 1") for (; first < end; first += GROUPS * WARPS * 16) {
      Keys loaded[GROUPS];
      EACH(group, GROUPS) loaded[group] = load(given, item, first + group * WARPS * 16, end);
      EACH(group, GROUPS) {
        own.add(loaded[group].pieces, end - first - group * WARPS * 16, [&](float product, int i) {
          return product * A::scale() + widen(loaded[group].bias[i]);
        });
      }
    }
    own.finish();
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
        const float weight = quick_exp(partials.top[warp][row] - top);
        total += weight * partials.total[warp][row];
        out += weight * partials.out[warp][row][channel];
      }
      out = total == 0 ? 0 : out / total;
      if constexpr (A::SPLITS == 1) {
        const i64 at = item.offset(row, A::OUT_STRIDE_0, A::OUT_STRIDE_1, A::OUT_STRIDE_2);
        static_cast<T*>(given.out)[at + channel] = as<T>(out);
      } else {
        const int query = item.among_splits(row);
        static_cast<float*>(given.out)[query * A::VALUE_SIZE + channel] = out;
        if (channel == 0) given.logarithms[query] = total == 0 ? NOTHING : top + logf(total);
      }
    }
  }

  // The keys that each block would take if all took as many.
  INLINE static float fair_share(const AttentionOperands& given) {
    float total = 0;
    for (int sequence = thread() % 32; sequence < A::SEQUENCES; sequence += 32) {
      total += length_of(given, sequence);
    }
    EACH(bit, 5) total += __shfl_xor_sync(ALL_LANES, total, 1 << bit);
    return fmaxf(total * (A::KEY_HEADS * PACKS) / BLOCKS, 1);
  }

  INLINE static void run(Block& block, u32 rank, const AttentionOperands& given) {
    Partials& partials = *reinterpret_cast<Partials*>(block.shared.scratch);
    const int warp = thread() / 32, row = Warp::row();
    constexpr int OF_A_SPLIT = A::SEQUENCES * A::KEY_HEADS * PACKS;
    const float splits_per_key = A::IS_RAGGED ? 1 / fair_share(given) : 0;
    for (int at = rank; at < OF_A_SPLIT * A::SPLITS; at += BLOCKS) {
      const int pack = at % OF_A_SPLIT, head = pack / PACKS;
      const Item item{head / A::KEY_HEADS, head % A::KEY_HEADS, pack % PACKS, at / OF_A_SPLIT};
      const int length = length_of(given, item.sequence);
      const int splits =
          A::IS_RAGGED ? min(max(int(length * splits_per_key + 0.5f), 1), A::SPLITS) : A::SPLITS;
      if (item.split >= splits) {
        if (item.has(thread())) given.logarithms[item.among_splits(thread())] = NOTHING;
        continue;
      }
      const Warp own = attend(given, item, length, splits);
      block.sync();  // what was in the scratch memory has been read
      EACH(i, 2) EACH(step, Warp::VALUE_STEPS) {
        const int query = Warp::own_query(i), channel = Warp::value_channel(step);
        if (query >= ROWS || channel >= A::VALUE_SIZE) continue;
        EACH(at, 8) partials.out[warp][query][channel + at] = own.sum(i, step, at);
      }
      if (row < ROWS && thread() % 4 == 0) {
        partials.top[warp][row] = own.top, partials.total[warp][row] = own.total;
      }
      block.sync();
      merge(given, item, partials);
    }
  }
};
