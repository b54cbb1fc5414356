// Values, vectors and faults.

#define EACH(index, count) UNROLL for (int index = 0; index < (count); ++index)
#define INFINITE __int_as_float(0x7f800000)

constexpr u32 ALL_LANES = ~0u;

constexpr __device__ int parts_of(int whole, int part) {
  return (whole + part - 1) / part;
}
constexpr __device__ int power_of_2(int least) {
  return least > 1 ? 2 * power_of_2(parts_of(least, 2)) : 1;
}

// A value is a float, an i64 or a bool, whatever its type in memory.
INLINE float widen(bf16 x) {
  return __int_as_float(u32(x.bits) << 16);
}
INLINE float widen(float x) {
  return x;
}
INLINE bool widen(bool x) {
  return x;
}
template <class Integer>
INLINE i64 widen(Integer x) {
  return x;
}

template <class From, class To>
INLINE void narrow(From x, To& to) {
  to = static_cast<To>(x);
}
template <class From>
INLINE void narrow(From x, bf16& to) {
  narrow(float(x), to);
}
template <class From>
INLINE void narrow(From x, f16& to) {
  narrow(float(x), to);
}
INLINE void narrow(float x, u8& to) {
  to = static_cast<u8>(static_cast<i64>(x));  // as PyTorch does, for those below 0
}
template <class To, class From>
INLINE To as(From x) {
  To result;
  narrow(x, result);
  return result;
}

template <class T>
INLINE T larger(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
INLINE T smaller(T a, T b) {
  return a < b || a != a ? a : b;
}
INLINE float magnitude(float x) {
  return fabsf(x);
}

// Kept in whole words, so that nothing waits for a load until an element is used.
template <class T, int WIDTH>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Vector {
  u32 words[sizeof(T) * WIDTH / 4];

  INLINE T get(int element) const {
    T result;
    memcpy(&result, reinterpret_cast<const char*>(words) + element * sizeof(T), sizeof(T));
    return result;
  }
  INLINE void set(int element, T value) {
    memcpy(reinterpret_cast<char*>(words) + element * sizeof(T), &value, sizeof(T));
  }
};

// See device/faults.py.
INLINE void report(i64* fault, i64 value, i64 limit) {
  fault[0] = value, fault[1] = limit;
}

INLINE i64 checked(i64 index, i64 limit, bool wraps, i64* fault) {
  const i64 own = wraps && index < 0 ? index + limit : index;
  if (u64(own) < u64(limit)) return own;
  report(fault, index, limit);
  return 0;
}
