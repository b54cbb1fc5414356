// Decoding with heads of up to 128. A warp takes one range of one *pack*: up to 8 query heads of a
// key head. The warps of a block read neighbouring memory, and never wait for each other.

static_assert(STEP == 16);

constexpr int PACKS = parts_of(GROUP, 8);
constexpr bool IS_SCALED = sizeof(STORED) == 1;

using Warp = WarpAttention<OPERAND, STORED, KEY_SIZE, VALUE_SIZE>;

struct Stage {
  Panel<32, KEY_SIZE, KEY_ROW, KEY_RUN, KEY_APART> keys;
  Panel<32, VALUE_SIZE, VALUE_ROW, VALUE_RUN, VALUE_APART> values;

  INLINE void fill(const Arguments& args, const Reader& from) {
    keys.fill(args.key.at(from.block, from.key_head), from.at);
    values.fill(args.value.at(from.block, from.key_head), from.at);
  }
  INLINE uint4 read(Warp::Piece piece) {
    if (!piece.exists(STEP)) return {};
    return piece.is_value ? values.at(piece.key, piece.channel) : keys.at(piece.key, piece.channel);
  }
};
static_assert(sizeof(Stage) * STAGES * WARPS <= SHARED_BYTES);

// Of a lane's channels of integer keys or values.
template <int STEPS, int SIZE>
struct Scales {
  SCALE of[STEPS][WIDTH];

  template <class First>
  INLINE Scales(ByHead<const SCALE> scales, int key_head, First first_channel) {
    if constexpr (IS_SCALED) {
      EACH(step, STEPS) EACH(i, WIDTH) {
        of[step][i] = *scales.at(key_head, min(first_channel(step) + i, SIZE - 1));
      }
    }
  }
  INLINE float operator()(int step, int i) const { return IS_SCALED ? widen(of[step][i]) : 1; }
};
using KeyScales = Scales<Warp::KEY_STEPS, KEY_SIZE>;

// Returns the factor of its scores. Queries are fewer than integer keys, so they take the scales,
// and are then brought into the range of f16.
INLINE float read_query(Warp& own, const TYPE* query, const KeyScales& scales) {
  using Loaded = Vector<TYPE, WIDTH>;
  Loaded loaded[Warp::KEY_STEPS] = {};
  EACH(step, Warp::KEY_STEPS) {
    const int channel = Warp::key_channel(step);
    if (channel < KEY_SIZE) loaded[step] = *reinterpret_cast<const Loaded*>(query + channel);
  }
  auto scaled = [&](int step, int i) { return widen(loaded[step].get(i)) * scales(step, i); };
  float norm = IS_SCALED ? 1e-30f : 1;
  if constexpr (IS_SCALED) {
    EACH(step, Warp::KEY_STEPS) EACH(i, WIDTH) norm = fmaxf(norm, fabsf(scaled(step, i)));
    EACH(bit, 2) norm = fmaxf(norm, __shfl_xor_sync(ALL_LANES, norm, 1 << bit));
  }
  const float inverse = 1 / norm;
  EACH(step, Warp::KEY_STEPS) EACH(pair, Warp::PAIRS) {
    own.queries[step][pair] = paired<OPERAND>(scaled(step, Warp::in_pair(pair, 0)) * inverse,
                                              scaled(step, Warp::in_pair(pair, 1)) * inverse);
  }
  return norm;
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
    decode(const __grid_constant__ Arguments args) {
  const int worker = blockIdx.x * WARPS + thread() / 32, key_head = worker / PACKS % KEY_HEADS;
  const int first_head = key_head * GROUP + worker % PACKS * 8;
  const int rows = min(GROUP - worker % PACKS * 8, 8),
            head = first_head + min(Warp::row(), rows - 1);
  Stage* stages = reinterpret_cast<Stage*>(shared_memory()) + thread() / 32 * STAGES;
  const int range = worker / (KEY_HEADS * PACKS);
  Walk<Stage, STAGES> walk(args, stages, range, key_head);
  const KeyScales key_scales(args.key_scale, key_head,
                             [](int step) { return Warp::key_channel(step); });
  const Scales<Warp::VALUE_STEPS, VALUE_SIZE> value_scales(
      args.value_scale, key_head, [](int step) { return Warp::value_channel(step); });

  while (walk.at.steps_left > 0) {
    const Outlet outlet = Outlet::from(args, range, walk.at);
    Warp own;
    const TYPE* query = args.query.at(outlet.sequence, head);
    const float factor = args.scale * read_query(own, query, key_scales);
    do {
      walk.wait<1>();
      __syncwarp();
      uint4 pieces[Warp::PIECES];
      EACH(i, Warp::PIECES) pieces[i] = walk.stage().read(Warp::piece(i));
      own.add(pieces, walk.at.keys_left(), [&](float product, int) { return product * factor; });
      __syncwarp();
      walk.refill();
    } while (walk.advance());
    own.finish();

    EACH(i, 2) {
      const float total = Warp::of_own_query(own.total, i);
      EACH(step, Warp::VALUE_STEPS) {
        const int channel = Warp::value_channel(step);
        if (Warp::own_query(i) >= rows || channel >= VALUE_SIZE) continue;
        outlet.put_sums<WIDTH>(first_head + Warp::own_query(i), channel, total, [&](int at) {
          return own.sum(i, step, at) * value_scales(step, at);
        });
      }
    }
    if (Warp::row() < rows && thread() % 4 == 0) outlet.put_weights(head, own.top, own.total);
  }
}
