// Paged attention of one query for each sequence. decode.py's `Form` defines the names in capitals.
//
// A *step* is 16 keys. The steps of all sequences, end to end, are cut into equal *ranges*, on the
// device, so a captured launch suits whatever lengths it later finds. A warp takes one range of one
// *pack*: up to 8 query heads of a key head. The warps of a block read neighbouring memory, and
// never wait for each other. A sequence that lies in several ranges is finished by `merge`.

constexpr int PACKS = parts_of(GROUP, 8), HEADS = KEY_HEADS * GROUP;
constexpr int FEWEST_STEPS = 2;  // in a range

using Warp = WarpAttention<OPERAND, STORED, KEY_SIZE, VALUE_SIZE>;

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
  ByHead<const STORED> key, value;             // by block and key head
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

// A lane reads back only what it has copied itself.
using Stage = uint4[Warp::PIECES][32];

INLINE void start_step(const Arguments& args, Cursor& at, int key_head, Stage& stage) {
  if (at.steps_left > 0) {
    const int* entry = args.table + at.sequence * args.table_stride + at.key / PAGE;
    const int block = at.length ? checked(*entry, args.blocks, false, args.bad_block) : 0;
    const STORED* keys = args.key.at(block, key_head) + at.key % PAGE * KEY_ROW;
    const STORED* values = args.value.at(block, key_head) + at.key % PAGE * VALUE_ROW;
    EACH(i, Warp::PIECES) {
      const Warp::Piece piece = Warp::piece(i);
      const u32 row = piece.key, channel = piece.channel;
      const STORED* from =
          piece.is_value
              ? values + (row * VALUE_ROW + channel / VALUE_RUN * VALUE_APART + channel % VALUE_RUN)
              : keys + (row * KEY_ROW + channel / KEY_RUN * KEY_APART + channel % KEY_RUN);
      start_copy(stage[i][thread() % 32], from, piece.exists(at.length - at.key));
    }
    at.advance(args);
  }
  commit_copies();
}

// Returns the factor of its scores. Queries are fewer than integer keys, so they take the scales,
// and are then brought into the range of f16.
INLINE float read_query(const Arguments& args, Warp& own, const TYPE* query, int key_head) {
  float wide[Warp::KEY_STEPS][Warp::PAIRS][2] = {}, largest = 1e-30f;
  EACH(step, Warp::KEY_STEPS) EACH(pair, Warp::PAIRS) EACH(i, 2) {
    const int channel = Warp::query_channel(step, pair, i);
    if (!query || Warp::key_channel(step) >= KEY_SIZE) continue;
    float& x = wide[step][pair][i] = widen(query[channel]);
    if constexpr (IS_SCALED) x *= widen(*args.key_scale.at(key_head, channel));
    largest = fmaxf(largest, fabsf(x));
  }
  EACH(bit, 2) largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1 << bit));
  const float norm = IS_SCALED ? largest : 1, inverse = 1 / norm;
  EACH(step, Warp::KEY_STEPS) EACH(pair, Warp::PAIRS) {
    own.queries[step][pair] =
        Warp::paired(wide[step][pair][0] * inverse, wide[step][pair][1] * inverse);
  }
  return args.scale * norm;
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
  int share, stage = 0;
  Cursor at = locate(args, range, share), ahead = at;
  _Pragma("unroll 1") for (int i = 0; i < STAGES; ++i) start_step(args, ahead, key_head, stages[i]);

  while (at.steps_left > 0) {
    const Cursor first = at;
    const int head = first_head + Warp::row();
    Warp own;
    const float factor = read_query(
        args, own, Warp::row() < rows ? args.query.at(at.sequence, head) : nullptr, key_head);
    for (bool goes_on = true; goes_on; stage = stage + 1 == STAGES ? 0 : stage + 1) {
      wait_for_copies<STAGES - 1>();
      uint4 pieces[Warp::PIECES];
      EACH(i, Warp::PIECES) pieces[i] = stages[stage][i][thread() % 32];
      own.add(pieces, at.length - at.key, [&](float product, int) { return product * factor; });
      start_step(args, ahead, key_head, stages[stage]);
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
    const float gains[] = {Warp::of_own_query(gain_of(own.total), 0),
                           Warp::of_own_query(gain_of(own.total), 1)};
    own.for_each_result([&](int i, int channel, float sum) {
      if (Warp::own_query(i) >= rows) return;
      const int head = first_head + Warp::own_query(i);
      if constexpr (IS_SCALED) sum *= widen(*args.value_scale.at(key_head, channel));
      if (is_whole) {
        args.out.at(sequence, head)[channel] = as<TYPE>(sum * gains[i]);
      } else {
        args.parts[slot][head].sums[channel] = sum;
      }
    });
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
  EACH(i, 4) args.out.at(sequence, head)[channel + i] = as<TYPE>(own.sums[i] * gain_of(own.total));
  if (channel == 0) write_lse(args, sequence, head, own.top, own.total);
}
