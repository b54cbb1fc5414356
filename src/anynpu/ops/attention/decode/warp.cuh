template <class T>
INLINE u32 paired(float low, float high) {
  return as<T>(low).bits | u32(as<T>(high).bits) << 16;
}
INLINE u32 word(uint4 x, int at) {
  return at == 0 ? x.x : at == 1 ? x.y : at == 2 ? x.z : x.w;
}
// The same 16 bits of two vectors.
INLINE u32 across(uint4 first, uint4 second, int at) {
  return __byte_perm(word(first, at / 2), word(second, at / 2), at % 2 ? 0x7632 : 0x5410);
}

// One warp's attention of up to 8 queries, on 16 keys at a time.
//
// A lane's 16 bytes of a key or a value feed `mma` as they lie in memory. That permutes the
// channels, so the queries and the results are permuted alike. The second product is transposed, so
// that the first one's results are its operand with no exchange between lanes.
//
// The products are in T. `Stored` is T, or i8 if that is f16.
template <class T, class Stored, int KEY_SIZE, int VALUE_SIZE>
struct WarpAttention {
  static constexpr int WIDTH = 16 / sizeof(Stored), PAIRS = WIDTH / 2;  // in a lane's 16 bytes
  static constexpr int KEY_STEPS = parts_of(KEY_SIZE, 4 * WIDTH);
  static constexpr int VALUE_STEPS = parts_of(VALUE_SIZE, 8 * WIDTH);
  static constexpr int PIECES = 2 * KEY_STEPS + 4 * VALUE_STEPS;

  // A lane's part of 16 keys and their values.
  struct Piece {
    bool is_value;
    int key, channel;

    INLINE bool exists(int keys) const {
      return key < keys && channel < (is_value ? VALUE_SIZE : KEY_SIZE);
    }
  };

  u32 queries[KEY_STEPS][PAIRS];          // of the query `row()`
  float top = -INFINITE, total = 0;       // the same
  float out[VALUE_STEPS][PAIRS][4] = {};  // see `sum`

  INLINE static int row() { return thread() % 32 / 4; }
  // A lane has the scores and the values of four keys.
  INLINE static int own_key(int i) { return i / 2 * 8 + thread() % 4 * 2 + i % 2; }
  INLINE static int key_channel(int step) { return (step * 4 + thread() % 4) * WIDTH; }
  INLINE static int value_channel(int step) { return (step * 8 + row()) * WIDTH; }
  // Which of the channels from `key_channel` on are in a word of `queries`.
  INLINE static int in_pair(int pair, int i) {
    return WIDTH == 8 ? pair * 2 + i : pair / 2 * 4 + i * 2 + pair % 2;
  }
  INLINE static Piece piece(int at) {
    const int rest = at - 2 * KEY_STEPS;
    if (rest < 0) return {false, at / KEY_STEPS * 8 + row(), key_channel(at % KEY_STEPS)};
    return {true, own_key(rest / VALUE_STEPS), value_channel(rest % VALUE_STEPS)};
  }

  // `score` takes the product with `own_key(i)`, and i. Pieces that do not exist are zeros.
  template <class Score>
  INLINE void add(const uint4 (&pieces)[PIECES], int keys, Score score) {
    float scores[4], higher = top;
    EACH(half, 2) {
      float sums[4] = {};
      EACH(step, KEY_STEPS) EACH(i, PAIRS / 2) {
        const uint4 key = pieces[half * KEY_STEPS + step];
        mma(T(), sums, {queries[step][2 * i], 0, queries[step][2 * i + 1], 0},
            of_channels(key, 2 * i), of_channels(key, 2 * i + 1));
      }
      EACH(i, 2) scores[half * 2 + i] = sums[i];
    }
    EACH(i, 4) {
      scores[i] = own_key(i) < keys ? score(scores[i], i) : -INFINITE;
      higher = fmaxf(higher, scores[i]);
    }
    EACH(bit, 2) higher = fmaxf(higher, __shfl_xor_sync(ALL_LANES, higher, 1 << bit));
    const float base = higher == -INFINITE ? 0 : higher, shrink = quick_exp(top - base);
    top = higher, total *= shrink;
    EACH(i, 4) total += scores[i] = quick_exp(scores[i] - base);

    const float shrinks[] = {of_own_query(shrink, 0), of_own_query(shrink, 1)};
    const uint4* values = pieces + 2 * KEY_STEPS;
    EACH(step, VALUE_STEPS) EACH(pair, PAIRS) {
      auto of = [&](int i, int odd) {
        return of_keys(values[i * VALUE_STEPS + step], values[(i + 1) * VALUE_STEPS + step],
                       pair * 2 + odd);
      };
      EACH(i, 4) out[step][pair][i] *= shrinks[i % 2];
      mma(T(), out[step][pair], {of(0, 0), of(0, 1), of(2, 0), of(2, 1)},
          paired<T>(scores[0], scores[1]), paired<T>(scores[2], scores[3]));
    }
  }

  // After the last keys. Until then, a lane has only its own part of `total`.
  INLINE void finish() { EACH(bit, 2) total += __shfl_xor_sync(ALL_LANES, total, 1 << bit); }

  // A lane has results for two queries.
  INLINE static int own_query(int i) { return thread() % 4 * 2 + i; }
  INLINE static float of_own_query(float by_row, int i) {
    return __shfl_sync(ALL_LANES, by_row, own_query(i) * 4);
  }
  // For `own_query(i)` and the channel `value_channel(step) + at`. It is yet to be divided.
  INLINE float sum(int i, int step, int at) const { return out[step][at / 2][at % 2 * 2 + i]; }

 private:
  // Two channels of a key, as `in_pair` has them.
  INLINE static u32 of_channels(uint4 key, int pair) {
    return WIDTH == 8 ? word(key, pair) : even_bytes_as_f16(word(key, pair / 2) >> pair % 2 * 8);
  }
  // One channel of two values.
  INLINE static u32 of_keys(uint4 first, uint4 second, int channel) {
    const u32 both = across(first, second, channel / (WIDTH / 8));
    return WIDTH == 8 ? both : even_bytes_as_f16(both >> channel % 2 * 8);
  }
};
