// Shares out the decoding of a paged cache. forms.py defines the names in capitals.
//
// A *step* is STEP keys. The steps of all sequences, end to end, are cut into equal *ranges*, on
// the device, so a captured launch suits whatever lengths it later finds. A sequence that lies in
// several ranges is finished by `merge`.

constexpr int HEADS = KEY_HEADS * GROUP;
constexpr int FEWEST_STEPS = 2;             // in a range
constexpr int WIDTH = 16 / sizeof(STORED);  // of a vector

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

struct Arguments {
  ByHead<const TYPE> query, query_rope;
  ByHead<TYPE> out;
  ByHead<float> lse;                           // or null
  ByHead<const STORED> key, value, key_rope;   // by block and key head
  ByHead<const SCALE> key_scale, value_scale;  // by key head and channel
  const int *lengths, *table;
  // Two for each range: of a sequence that began in an earlier one, and of one that begins in it.
  Part (*parts)[HEADS];
  i64 *bad_block, *bad_length;
  i64 table_stride;
  int key_limit, sequences, blocks, ranges;
  int team;  // the warps that merge the same channels
  float scale;
  int listed[MOST_LISTED];  // the lengths, if `lengths` is null. That spares the host a copy.

  INLINE int length(int sequence) const { return (lengths ? lengths : listed)[sequence]; }
};

INLINE int steps_of(int keys) {
  return max(parts_of(keys, STEP), 1);  // an empty sequence has a result too
}

INLINE int length_of(const Arguments& args, int sequence) {
  const int length = args.length(sequence);
  if (length >= 0 && length <= args.key_limit) return length;
  report(args.bad_length, length, args.key_limit);
  return 0;
}

struct Cursor {
  int sequence, key, length;
  int steps_left;  // in the range

  INLINE int keys_left() const { return length - key; }
  INLINE bool ends_sequence() const { return keys_left() <= STEP; }
  INLINE void advance(const Arguments& args) {
    const bool ends = ends_sequence();
    key = ends ? 0 : key + STEP;
    if (--steps_left > 0 && ends) length = length_of(args, ++sequence);
  }
};

// The steps of each range, but the last ones have fewer or none.
INLINE int share_of(const Arguments& args, int all_steps) {
  return max(parts_of(all_steps, args.ranges), FEWEST_STEPS);
}

// Each lane counts the steps of some neighbouring sequences.
struct Tally {
  int each, before, own = 0, total;

  INLINE explicit Tally(const Arguments& args) : each(parts_of(args.sequences, 32)) {
    const int lane = thread() % 32;
    _Pragma("unroll 8") for (int at = lane * each; at < (lane + 1) * each; ++at) {
      const u32 length = args.length(min(at, args.sequences - 1));
      own += at < args.sequences ? steps_of(length <= args.key_limit ? length : 0) : 0;
    }
    int through = own;
    EACH(bit, 5) {
      const int earlier = __shfl_sync(ALL_LANES, through, (lane - (1 << bit)) & 31);
      if (lane >= 1 << bit) through += earlier;
    }
    before = through - own, total = __shfl_sync(ALL_LANES, through, 31);
  }
};

INLINE Cursor locate(const Arguments& args, int range) {
  const Tally tally(args);
  const int share = share_of(args, tally.total), start = range * share;
  if (start >= tally.total) return {};
  const int finder = __popc(__ballot_sync(ALL_LANES, tally.before + tally.own <= start));
  const int steps = min(share, tally.total - start);
  int step = start - __shfl_sync(ALL_LANES, tally.before, finder);
  for (int sequence = finder * tally.each;; ++sequence) {
    const int length = length_of(args, sequence);
    if (step < steps_of(length)) return {sequence, step * STEP, length, steps};
    step -= steps_of(length);
  }
}

// A step of one head in shared memory, which COPIERS threads fill. Eight neighbouring lanes copy
// one line of memory, and the swizzle spreads over the banks what eight neighbouring lanes read.
template <int COPIERS, int SIZE, int ROW, int RUN, int APART>
struct Panel {
  // For a run. As a power of two, it lets a thread's vectors lie at constant distances.
  static constexpr u32 LANES = power_of_2(RUN / WIDTH);

  uint4 vectors[STEP][parts_of(SIZE / WIDTH, 8) * 8];

  struct Place {
    int run, key, channel;

    INLINE static Place of(u32 number) {
      return {int(number / LANES / STEP), int(number / LANES % STEP), int(number % LANES * WIDTH)};
    }
    INLINE i64 offset() const { return i64(run) * APART + i64(key) * ROW + channel; }
  };

  INLINE uint4& at(u32 key, u32 channel) {
    return vectors[key][channel / WIDTH ^ (key & 6) ^ key % 2 * 4];
  }
  INLINE void fill(const STORED* block, Cursor from) {
    const Place own = Place::of(threadIdx.x % COPIERS);
    const STORED* first = block + u32(from.key) % PAGE * i64(ROW) + own.offset();
    EACH(turn, parts_of(SIZE / RUN * STEP * LANES, COPIERS)) {
      const Place more = Place::of(turn * COPIERS);
      const int run = own.run | more.run, key = own.key | more.key;
      const int channel = own.channel | more.channel;
      if (run >= SIZE / RUN || channel >= RUN) continue;
      start_copy(at(key, run * RUN + channel), first + more.offset(), key < from.keys_left());
    }
  }
};

struct Reader {
  Cursor at;
  int key_head, block = -1;

  template <class Stage>
  INLINE void fill(const Arguments& args, Stage& stage) {
    if (at.steps_left <= 0) return;
    if (block < 0 || at.key % PAGE == 0) {
      const int* entry = args.table + at.sequence * args.table_stride + at.key / PAGE;
      block = at.length ? checked(*entry, args.blocks, false, args.bad_block) : 0;
    }
    stage.fill(args, *this);
    at.advance(args);
  }
};

// Goes through one range of one key head. Its copies run AHEAD steps ahead.
template <class Stage, int AHEAD>
struct Walk {
  const Arguments& args;
  Stage* stages;
  int current = 0;
  Cursor at;
  Reader reader;

  INLINE Walk(const Arguments& args, Stage* stages, int range, int key_head)
      : args(args), stages(stages) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    at = locate(args, range), reader = {at, key_head};
    _Pragma("unroll 1") for (int i = 0; i < AHEAD; ++i) start_copies(stages[i]);
  }

  INLINE Stage& stage(int ahead = 0) const {
    return stages[current + ahead - (current + ahead >= STAGES ? STAGES : 0)];
  }
  // For the thread's own copies, of this many steps. `refill` must follow before the next step.
  template <int STEPS>
  INLINE static void wait() {
    wait_for_copies<AHEAD - STEPS>();
  }
  INLINE void refill() { start_copies(stage(AHEAD)); }
  // Returns whether the same sequence goes on.
  INLINE bool advance() {
    current = current + 1 == STAGES ? 0 : current + 1;
    const bool goes_on = !at.ends_sequence() && at.steps_left > 1;
    at.advance(args);
    return goes_on;
  }

 private:
  INLINE void start_copies(Stage& stage) {
    reader.fill(args, stage);
    commit_copies();
  }
};

template <class T, int COUNT, class Element>
INLINE void write(T* to, Element element) {
  Vector<T, COUNT> vector;
  EACH(i, COUNT) vector.set(i, as<T>(element(i)));
  *reinterpret_cast<Vector<T, COUNT>*>(to) = vector;
}

// Takes the results of a range for one sequence.
struct Outlet {
  const Arguments& args;
  int sequence, part;  // which is -1 if the range has all of it

  INLINE static Outlet from(const Arguments& args, int range, Cursor start) {
    const bool is_whole = start.key == 0 && steps_of(start.length) <= start.steps_left;
    return {args, start.sequence, is_whole ? -1 : 2 * range + (start.key == 0)};
  }

  template <int COUNT, class Sum>
  INLINE void put_sums(int head, int channel, float total, Sum sum) const {
    if (part >= 0) return write<float, COUNT>(args.parts[part][head].sums + channel, sum);
    const float gain = total == 0 ? 0 : 1 / total;
    write<TYPE, COUNT>(args.out.at(sequence, head) + channel, [&](int i) { return sum(i) * gain; });
  }
  INLINE void put_weights(int head, float top, float total) const {
    if (part >= 0) {
      args.parts[part][head].top = top, args.parts[part][head].total = total;
    } else if (args.lse.data) {
      *args.lse.at(sequence, head) = total == 0 ? INFINITE : top + logf(total);
    }
  }
};
