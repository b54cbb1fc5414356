// Attention of one query for each sequence, on a paged int8 cache. decode.py's `Form` defines the
// names in capitals.
//
// A *step* is 16 keys. The steps of all sequences, end to end, are cut into equal *ranges*, on the
// device, so a captured launch suits whatever lengths it later finds. A warp takes one range of one
// *pack*: up to 8 query heads of a key head. The warps of a block read neighbouring memory, and
// never wait for each other. A sequence that lies in several ranges is finished by `merge`.

constexpr int PACKS = parts_of(GROUP, 8), HEADS = KEY_HEADS * GROUP;
constexpr int FEWEST_STEPS = 2;  // in a range

using Warp = WarpAttention<f16, i8, KEY_SIZE, VALUE_SIZE>;

template <class T>
struct ByHead {
  T* data;
  i64 outer, head;  // strides

  INLINE T* at(int first, int second) const { return data + first * outer + second * head; }
};

// Of one query head, over the part of a sequence that lies in one range.
struct alignas(16) Part {
  float sums[VALUE_SIZE];
  float top, total;
};

// A sequence's parts are in the slots from `first` on.
struct alignas(8) Slots {
  int first, count;
};

struct Arguments {
  ByHead<const TYPE> query;
  ByHead<TYPE> out;
  ByHead<float> lse;                           // or null
  ByHead<const i8> key, value;                 // by block and key head
  ByHead<const SCALE> key_scale, value_scale;  // by key head and channel
  const int *lengths, *table;
  Slots* slots;
  Part (*parts)[HEADS];
  i64 *bad_block, *bad_length;
  i64 table_stride;
  int sequences, key_limit, blocks, ranges;
  int team;  // the warps that merge one query head
  float scale;
};

INLINE int steps_of(int keys) {
  return max(parts_of(keys, 16), 1);  // an empty sequence has a result too
}

INLINE int length_of(const Arguments& args, int sequence) {
  const int length = args.lengths[sequence];
  if (length >= 0 && length <= args.key_limit) return length;
  report(args.bad_length, length, args.key_limit);
  return 0;
}

struct Cursor {
  int sequence, key, length;
  int steps_left;  // in the range

  INLINE bool ends_sequence() const { return key + 16 >= length; }
  INLINE void advance(const Arguments& args) {
    const bool ends = ends_sequence();
    key = ends ? 0 : key + 16;
    if (--steps_left > 0 && ends) length = length_of(args, ++sequence);
  }
};

// The start of a range. Each has `share` steps, but the last ones have fewer or none.
INLINE Cursor locate(const Arguments& args, int range, int& share) {
  const int lane = thread() % 32, each = parts_of(args.sequences, 32);
  int own = 0;
  _Pragma("unroll 8") for (int at = lane * each; at < (lane + 1) * each; ++at) {
    const u32 length = args.lengths[min(at, args.sequences - 1)];
    own += at < args.sequences ? steps_of(length <= args.key_limit ? length : 0) : 0;
  }
  int through = own;
  EACH(bit, 5) {
    const int earlier = __shfl_sync(ALL_LANES, through, (lane - (1 << bit)) & 31);
    if (lane >= 1 << bit) through += earlier;
  }
  const int total = __shfl_sync(ALL_LANES, through, 31);
  share = max(parts_of(total, args.ranges), FEWEST_STEPS);
  const int start = range * share;
  if (start >= total) return {};
  const int finder = __popc(__ballot_sync(ALL_LANES, through <= start));
  int step = start - __shfl_sync(ALL_LANES, through - own, finder);
  for (int sequence = finder * each;; ++sequence) {
    const int length = length_of(args, sequence);
    if (step < steps_of(length)) return {sequence, step * 16, length, min(share, total - start)};
    step -= steps_of(length);
  }
}

// A step's keys or values in shared memory, as vectors. Eight neighbouring lanes copy one line of
// memory, and the swizzle spreads over the banks what eight neighbouring lanes read.
template <int SIZE, int ROW, int RUN, int APART, bool ARE_VALUES>
struct Panel {
  static constexpr u32 IN_A_ROW = SIZE / Warp::WIDTH, IN_A_RUN = RUN / Warp::WIDTH;

  uint4 vectors[16][8];

  INLINE uint4& at(u32 key, u32 vector) {
    return vectors[key][vector ^ (ARE_VALUES ? key & 6 : key % 2 * 4)];
  }
  INLINE void start(const i8* from, int keys) {
    EACH(turn, parts_of(16 * IN_A_ROW, 32)) {
      const u32 own = turn * 32 + thread() % 32;
      const u32 run = own / IN_A_RUN / 16, key = own / IN_A_RUN % 16, vector = own % IN_A_RUN;
      if (own >= 16 * IN_A_ROW) break;
      start_copy(at(key, run * IN_A_RUN + vector),
                 from + (run * APART + key * ROW + vector * Warp::WIDTH), int(key) < keys);
    }
  }
  INLINE uint4 read(Warp::Piece piece) {
    return piece.exists(16) ? at(piece.key, piece.channel / Warp::WIDTH) : uint4{};
  }
};

struct Stage {
  Panel<KEY_SIZE, KEY_ROW, KEY_RUN, KEY_APART, false> keys;
  Panel<VALUE_SIZE, VALUE_ROW, VALUE_RUN, VALUE_APART, true> values;
};

// Runs STAGES steps ahead of the products.
struct Copier {
  Cursor at;
  int key_head, block = -1;

  INLINE void start(const Arguments& args, Stage& stage) {
    if (at.steps_left > 0) {
      if (block < 0 || at.key % PAGE == 0) {
        const int* entry = args.table + at.sequence * args.table_stride + at.key / PAGE;
        block = at.length ? checked(*entry, args.blocks, false, args.bad_block) : 0;
      }
      const int row = at.key % PAGE, keys = at.length - at.key;
      stage.keys.start(args.key.at(block, key_head) + row * KEY_ROW, keys);
      stage.values.start(args.value.at(block, key_head) + row * VALUE_ROW, keys);
      at.advance(args);
    }
    commit_copies();
  }
};

// Of a lane's channels of keys or values.
template <int STEPS, int SIZE>
struct Scales {
  SCALE of[STEPS][Warp::WIDTH];

  template <class First>
  INLINE Scales(ByHead<const SCALE> scales, int key_head, First first_channel) {
    EACH(step, STEPS) EACH(i, Warp::WIDTH) {
      of[step][i] = *scales.at(key_head, min(first_channel(step) + i, SIZE - 1));
    }
  }
  INLINE float operator()(int step, int i) const { return widen(of[step][i]); }
};
using KeyScales = Scales<Warp::KEY_STEPS, KEY_SIZE>;

// Returns the factor of its scores. Queries are fewer than keys, so they take the scales,
// and are then brought into the range of f16.
INLINE float read_query(Warp& own, const TYPE* query, const KeyScales& scales) {
  using Loaded = Vector<TYPE, Warp::WIDTH>;
  Loaded loaded[Warp::KEY_STEPS] = {};
  EACH(step, Warp::KEY_STEPS) {
    const int channel = Warp::key_channel(step);
    if (channel < KEY_SIZE) loaded[step] = *reinterpret_cast<const Loaded*>(query + channel);
  }
  auto scaled = [&](int step, int i) { return widen(loaded[step].get(i)) * scales(step, i); };
  float norm = 1e-30f;
  EACH(step, Warp::KEY_STEPS) EACH(i, Warp::WIDTH) norm = fmaxf(norm, fabsf(scaled(step, i)));
  EACH(bit, 2) norm = fmaxf(norm, __shfl_xor_sync(ALL_LANES, norm, 1 << bit));
  const float inverse = 1 / norm;
  EACH(step, Warp::KEY_STEPS) EACH(pair, Warp::PAIRS) {
    own.queries[step][pair] = Warp::paired(scaled(step, Warp::in_pair(pair, 0)) * inverse,
                                           scaled(step, Warp::in_pair(pair, 1)) * inverse);
  }
  return norm;
}

template <class T, int COUNT, class Element>
INLINE void write(T* to, Element element) {
  Vector<T, COUNT> vector;
  EACH(i, COUNT) vector.set(i, as<T>(element(i)));
  *reinterpret_cast<Vector<T, COUNT>*>(to) = vector;
}

INLINE float gain_of(float total) {
  return total == 0 ? 0 : 1 / total;
}

INLINE void write_lse(const Arguments& args, int sequence, int head, float top, float total) {
  if (args.lse.data) *args.lse.at(sequence, head) = total == 0 ? INFINITE : top + logf(total);
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
    decode(const __grid_constant__ Arguments args) {
  Stage* stages = reinterpret_cast<Stage*>(shared_memory()) + thread() / 32 * STAGES;
  const int worker = blockIdx.x * WARPS + thread() / 32, range = worker / (KEY_HEADS * PACKS);
  const int key_head = worker / PACKS % KEY_HEADS,
            first_head = key_head * GROUP + worker % PACKS * 8;
  const int rows = min(GROUP - worker % PACKS * 8, 8);
  wait_for_earlier_kernels();
  let_later_kernels_start();
  const KeyScales key_scales(args.key_scale, key_head,
                             [](int step) { return Warp::key_channel(step); });
  const Scales<Warp::VALUE_STEPS, VALUE_SIZE> value_scales(
      args.value_scale, key_head, [](int step) { return Warp::value_channel(step); });
  int share, stage = 0;
  Cursor at = locate(args, range, share);
  Copier copier{at, key_head};
  _Pragma("unroll 1") for (int i = 0; i < STAGES; ++i) copier.start(args, stages[i]);

  while (at.steps_left > 0) {
    const Cursor first = at;
    const int head = first_head + min(Warp::row(), rows - 1);
    Warp own;
    const float factor = args.scale * read_query(own, args.query.at(at.sequence, head), key_scales);
    for (bool goes_on = true; goes_on; stage = stage + 1 == STAGES ? 0 : stage + 1) {
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      uint4 pieces[Warp::PIECES];
      EACH(i, Warp::PIECES) {
        const Warp::Piece piece = Warp::piece(i);
        pieces[i] =
            piece.is_value ? stages[stage].values.read(piece) : stages[stage].keys.read(piece);
      }
      own.add(pieces, at.length - at.key, [&](float product, int) { return product * factor; });
      __syncwarp();
      copier.start(args, stages[stage]);
      goes_on = !at.ends_sequence() && at.steps_left > 1;
      at.advance(args);
    }
    own.finish();

    // Along the steps, the range or the sequence changes from one part to the next. So each sum of
    // the two is one part's slot.
    const int sequence = first.sequence, slot = range + sequence;
    const int beyond = steps_of(first.length) - first.steps_left;
    const bool is_whole = first.key == 0 && beyond <= 0;
    if (first.key == 0 && first_head == 0 && thread() % 32 == 0) {
      args.slots[sequence] = {slot, 1 + parts_of(max(beyond, 0), share)};
    }
    EACH(i, 2) {
      const float gain = Warp::of_own_query(is_whole ? gain_of(own.total) : 1, i);
      const int head = first_head + Warp::own_query(i);
      EACH(step, Warp::VALUE_STEPS) {
        const int channel = Warp::value_channel(step);
        if (Warp::own_query(i) >= rows || channel >= VALUE_SIZE) continue;
        auto result = [&](int at) { return own.sum(i, step, at) * gain * value_scales(step, at); };
        if (is_whole) {
          write<TYPE, Warp::WIDTH>(args.out.at(sequence, head) + channel, result);
        } else {
          write<float, Warp::WIDTH>(args.parts[slot][head].sums + channel, result);
        }
      }
    }
    if (Warp::row() >= rows || thread() % 4) continue;
    if (is_whole) {
      write_lse(args, sequence, head, own.top, own.total);
    } else {
      args.parts[slot][head].top = own.top, args.parts[slot][head].total = own.total;
    }
  }
}

// Four channels of a `Part`.
struct Merged {
  float sums[4] = {}, top = -INFINITE, total = 0;

  INLINE void add(const Merged& other) {
    const float higher = fmaxf(top, other.top), base = higher == -INFINITE ? 0 : higher;
    const float own = __expf(top - base), theirs = __expf(other.top - base);
    EACH(i, 4) sums[i] = sums[i] * own + other.sums[i] * theirs;
    top = higher, total = total * own + other.total * theirs;
  }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    merge(const __grid_constant__ Arguments args) {
  constexpr int AT_ONCE = 6;
  Merged* of_threads = reinterpret_cast<Merged*>(shared_memory());
  const int warp = thread() / 32, row = (blockIdx.x * WARPS + warp) / args.team;
  const int sequence = row / HEADS, head = row % HEADS, channel = thread() % 32 * 4;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  const Slots slots = sequence < args.sequences ? args.slots[sequence] : Slots{0, 1};
  const int count = slots.count > 1 && channel < VALUE_SIZE ? slots.count : 0;
  Merged own;
  for (int first = warp % args.team; first < count; first += AT_ONCE * args.team) {
    Merged loaded[AT_ONCE];
    EACH(i, AT_ONCE) {
      if (first + i * args.team >= count) continue;
      const Part& part = args.parts[slots.first + first + i * args.team][head];
      const auto sums = *reinterpret_cast<const Vector<float, 4>*>(part.sums + channel);
      loaded[i] = {{sums.get(0), sums.get(1), sums.get(2), sums.get(3)}, part.top, part.total};
    }
    EACH(i, AT_ONCE) own.add(loaded[i]);
  }
  of_threads[thread()] = own;
  __syncthreads();
  if (!count || warp % args.team) return;
  for (int other = 1; other < args.team; ++other) own.add(of_threads[thread() + other * 32]);
  const float gain = gain_of(own.total);
  write<TYPE, 4>(args.out.at(sequence, head) + channel, [&](int i) { return own.sums[i] * gain; });
  if (channel == 0) write_lse(args, sequence, head, own.top, own.total);
}
