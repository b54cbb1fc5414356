// Finishes the sequences that lie in several ranges. A team of warps takes a *run* of channels.

// A sequence that lies in `count` ranges, from `first` on.
struct Cut {
  short sequence, first, count;

  INLINE int part(int number) const { return 2 * (first + number) + (number == 0); }
};

// Four channels of a `Part`.
struct Merged {
  float sums[4] = {}, top = -INFINITE, total = 0;

  INLINE void add(const Merged& other) {
    const float higher = fmaxf(top, other.top), base = higher == -INFINITE ? 0 : higher;
    const float own = quick_exp(top - base), theirs = quick_exp(other.top - base);
    EACH(i, 4) sums[i] = sums[i] * own + other.sums[i] * theirs;
    top = higher, total = total * own + other.total * theirs;
  }
};

INLINE Merged merge_some(const Arguments& args, Cut cut, int head, int channel) {
  constexpr int AT_ONCE = 6;
  Merged own;
  for (int first = thread() / 32 % args.team; first < cut.count; first += AT_ONCE * args.team) {
    Merged loaded[AT_ONCE];
    EACH(i, AT_ONCE) {
      if (first + i * args.team >= cut.count) continue;
      const Part& part = args.parts[cut.part(first + i * args.team)][head];
      const auto sums = *reinterpret_cast<const Vector<float, 4>*>(part.sums + channel);
      loaded[i] = {{sums.get(0), sums.get(1), sums.get(2), sums.get(3)}, part.top, part.total};
    }
    EACH(i, AT_ONCE) own.add(loaded[i]);
  }
  return own;
}

struct Merging {
  Merged of_threads[WARPS * 32];
  Cut cuts[MOST_SEQUENCES];
  int count;

  // One warp does it.
  INLINE void list_cuts(const Arguments& args) {
    const Tally tally(args);
    const int lane = thread() % 32, share = share_of(args, tally.total);
    int step = tally.before, listed = 0;
    for (int sequence = lane * tally.each; sequence < (lane + 1) * tally.each; ++sequence) {
      const int range = step / share;
      if (sequence < args.sequences) step += steps_of(length_of(args, sequence));
      const int parts = sequence < args.sequences ? (step - 1) / share - range + 1 : 1;
      const u32 are_cut = __ballot_sync(ALL_LANES, parts > 1);
      const int place = listed + __popc(are_cut & ((1u << lane) - 1));
      if (parts > 1) cuts[place] = {short(sequence), short(range), short(parts)};
      listed += __popc(are_cut);
    }
    if (lane == 0) count = listed;
  }
};
static_assert(sizeof(Merging) <= MERGING_BYTES);

// It starts when `decode` has stopped waiting, so it may read the lengths before its own wait.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 4)
    merge(const __grid_constant__ Arguments args) {
  constexpr int RUNS = parts_of(VALUE_SIZE, MERGED_CHANNELS);
  Merging& shared = *reinterpret_cast<Merging*>(shared_memory());
  const int warp = thread() / 32, run = (blockIdx.x * WARPS + warp) / args.team;
  const int listed = run / RUNS / HEADS, head = run / RUNS % HEADS;
  const int channel = run % RUNS * MERGED_CHANNELS + thread() % 32 * 4;
  let_later_kernels_start();
  if (warp == 0) shared.list_cuts(args);
  __syncthreads();
  const Cut cut = listed < shared.count && channel < VALUE_SIZE ? shared.cuts[listed] : Cut{};
  wait_for_earlier_kernels();
  Merged own = merge_some(args, cut, head, channel);
  shared.of_threads[thread()] = own;
  __syncthreads();
  if (!cut.count || warp % args.team) return;
  for (int other = 1; other < args.team; ++other) own.add(shared.of_threads[thread() + other * 32]);
  const Outlet outlet{args, cut.sequence, -1};
  outlet.put_sums<4>(head, channel, own.total, [&](int i) { return own.sums[i]; });
  if (channel == 0) outlet.put_weights(head, own.top, own.total);
}
