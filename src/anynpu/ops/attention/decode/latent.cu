// Decoding with MLA: up to 16 heads share one key of 512 + 64, whose first part is their value too.
//
// A block takes one range. For the scores, a warp takes 8 keys and half of the channels. For the
// results it takes all keys and 64 channels. As in warp.cuh, vectors feed `mma` as they lie.

static_assert(KEY_HEADS == 1 && GROUP <= 16 && KEY_SIZE == 64 * WARPS && ROPE_SIZE == 64);
static_assert(STEP == 32 && WARPS == 8);

constexpr int THREADS = WARPS * 32;
constexpr int TURNS = (KEY_SIZE + ROPE_SIZE) / 64;  // of 32 channels in each half. Rope's is last.

struct Stage {
  Panel<THREADS, KEY_SIZE, KEY_ROW, KEY_RUN, KEY_APART> latent;
  Panel<THREADS, ROPE_SIZE, ROPE_ROW, ROPE_RUN, ROPE_APART> rope;

  INLINE void fill(const Arguments& args, const Reader& from) {
    latent.fill(args.key.at(from.block, 0), from.at);
    rope.fill(args.key_rope.at(from.block, 0), from.at);
  }
};

// By half, by 8 keys, and by the lane that has them from `mma` and needs them for the next.
using Scores = Vector<float, 4>[2][STEP / 8][32];

struct Shared {
  Stage stages[STAGES];
  Scores scores[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A lane has two heads, and two of each 8 keys.
struct Heads {
  uint4 queries[TURNS][2];
  float top[2] = {-INFINITE, -INFINITE}, total[2] = {};
  float out[8][4] = {};  // see `sum`

  INLINE static int lane() { return threadIdx.x % 32; }
  INLINE static int half() { return threadIdx.x / 32 % 2; }
  INLINE static int head(int i) { return lane() / 4 + i * 8; }
  INLINE static int key(int eighth, int i) { return eighth * 8 + lane() % 4 * 2 + i; }
  INLINE static int key_channel(int turn) {
    return turn % (TURNS - 1) * 64 + half() * 32 + lane() % 4 * 8;
  }
  // Its results are for 16 channels from here on.
  INLINE static int first_channel() { return threadIdx.x / 32 * 64 + lane() % 4 * 16; }
  INLINE float sum(int i, int at) const { return out[at % 8][i * 2 + at / 8]; }

  INLINE Heads(const Arguments& args, int sequence) {
    EACH(turn, TURNS) EACH(i, 2) {
      const ByHead<const TYPE> all = turn + 1 < TURNS ? args.query : args.query_rope;
      auto pair = [&](int own, int at) {
        const TYPE* query = all.at(sequence, min(head(own), GROUP - 1)) + key_channel(turn);
        return reinterpret_cast<const u32*>(query)[2 * i + at];
      };
      queries[turn][i] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }
  }

  INLINE void score(Stage& stage, Scores& scores, int keys, float scale) const {
    const int eighth = threadIdx.x / 64, row = eighth * 8 + lane() / 4;
    float sums[2][4] = {};
    EACH(turn, TURNS) {
      const int channel = key_channel(turn);
      const uint4 vector =
          turn + 1 < TURNS ? stage.latent.at(row, channel) : stage.rope.at(row, channel);
      mma(TYPE(), sums[0], queries[turn][0], vector.x, vector.y);
      mma(TYPE(), sums[1], queries[turn][1], vector.z, vector.w);
    }
    Vector<float, 4> own;
    EACH(i, 4)
    own.set(i, key(eighth, i % 2) < keys ? (sums[0][i] + sums[1][i]) * scale : -INFINITE);
    scores[half()][eighth][lane()] = own;
  }

  INLINE void add(Stage& stage, const Scores& halves) {
    float scores[STEP / 8][4], higher[] = {top[0], top[1]}, bases[2], shrinks[2];
    EACH(eighth, STEP / 8) {
      const auto first = halves[0][eighth][lane()], last = halves[1][eighth][lane()];
      EACH(i, 4) {
        scores[eighth][i] = first.get(i) + last.get(i);
        higher[i / 2] = fmaxf(higher[i / 2], scores[eighth][i]);
      }
    }
    EACH(i, 2) {
      EACH(bit, 2) higher[i] = fmaxf(higher[i], __shfl_xor_sync(ALL_LANES, higher[i], 1 << bit));
      bases[i] = higher[i] == -INFINITE ? 0 : higher[i], shrinks[i] = quick_exp(top[i] - bases[i]);
      top[i] = higher[i], total[i] *= shrinks[i];
    }
    EACH(at, 8) EACH(i, 4) out[at][i] *= shrinks[i / 2];
    EACH(part, STEP / 16) {
      u32 weights[4];
      uint4 values[4];
      EACH(i, 4) {
        const int eighth = part * 2 + i / 2, own = i % 2;
        const float even = quick_exp(scores[eighth][own * 2] - bases[own]);
        const float odd = quick_exp(scores[eighth][own * 2 + 1] - bases[own]);
        total[own] += even + odd, weights[i] = paired<TYPE>(even, odd);
        values[i] = stage.latent.at(key(eighth, i % 2), threadIdx.x / 32 * 64 + lane() / 4 * 8);
      }
      EACH(at, 8) {
        mma(TYPE(), out[at], {weights[0], weights[1], weights[2], weights[3]},
            across(values[0], values[1], at), across(values[2], values[3], at));
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
    decode(const __grid_constant__ Arguments args) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  Walk<Stage, STAGES - 1> walk(args, shared.stages, blockIdx.x, 0);
  while (walk.at.steps_left > 0) {
    const Outlet outlet = Outlet::from(args, blockIdx.x, walk.at);
    Heads own(args, outlet.sequence);
    walk.wait<1>();
    __syncthreads();
    own.score(walk.stage(), shared.scores[0], walk.at.keys_left(), args.scale);
    // Scores are a step ahead, so that one barrier serves both products.
    int turn = 0;
    do {
      walk.wait<2>();
      __syncthreads();
      own.add(walk.stage(), shared.scores[turn]);
      own.score(walk.stage(1), shared.scores[turn ^= 1], walk.at.keys_left() - STEP, args.scale);
      walk.refill();
    } while (walk.advance());

    EACH(i, 2) {
      float total = own.total[i];
      EACH(bit, 2) total += __shfl_xor_sync(ALL_LANES, total, 1 << bit);
      if (Heads::head(i) >= GROUP) continue;
      outlet.put_sums<16>(Heads::head(i), Heads::first_channel(), total,
                          [&](int at) { return own.sum(i, at); });
      if (Heads::first_channel() == 0) outlet.put_weights(Heads::head(i), own.top[i], total);
    }
  }
}
