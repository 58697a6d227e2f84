// One row of logits, `kLanes` at a time. rows.cpp includes this once for each instruction set.

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int64_t kBlock = 512;  // columns that are summed in float before they join a sum in double

inline Floats all(float value) { return value - Floats{}; }

inline Floats load(const float* from) {
  Floats values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

inline Floats load(const Bfloat16* from) {
  Halves values;
  std::memcpy(&values, from, sizeof values);
  return (Floats)(__builtin_convertvector(values, Words) << 16);
}

inline void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

// Rounds to the nearest even, as torch does.
inline void store(Bfloat16* to, Floats values) {
  const Words bits = (Words)values;
  const Words rounded = values == values ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : Words{} + 0x7fc0;
  const Halves halves = __builtin_convertvector(rounded, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

// The lanes from `count` on repeat the first, which leaves a maximum as it is.
template <typename T>
inline Floats load_some(const T* from, int64_t count) {
  T lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = from[lane < count ? lane : 0];
  return load(lanes);
}

template <typename T>
inline void store_some(T* to, Floats values, int64_t count) {
  T lanes[kLanes];
  store(lanes, values);
  std::memcpy(to, lanes, count * sizeof(T));
}

inline double sum_of(Floats values, int64_t count = kLanes) {
  double sum = 0;
  for (int lane = 0; lane < count; ++lane) sum += values[lane];
  return sum;
}

// For x up to a little above 0. It is 2^n·exp(r) with |r| ≤ ln(2)/2, where Taylor's series to r^7 is within 1e-8.
inline Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = multiply_add(x, all(1.44269504f), all(kRounder));
  const Floats n = shifted - kRounder;
  // ln(2) in two parts. The first has few bits, so its product is exact.
  const Floats r = multiply_add(n, all(-3.19461849e-5f), multiply_add(n, all(-0.693115234375f), x));
  Floats series = multiply_add(all(1.0f / 5040), r, all(1.0f / 720));
  series = multiply_add(series, r, all(1.0f / 120));
  series = multiply_add(series, r, all(1.0f / 24));
  series = multiply_add(series, r, all(1.0f / 6));
  series = multiply_add(series, r, all(0.5f));
  series = multiply_add(series, r, all(1.0f));
  series = multiply_add(series, r, all(1.0f));
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;  // NaN fails the comparison, and so stays NaN
}

// cap·tanh(logits / cap), from the exponential of a number that is never above 0.
template <bool kCapped>
inline Floats capped(Floats logits, float cap) {
  if (!kCapped) return logits;
  const Floats decay = exponential((logits < 0.0f ? logits : -logits) * (2 / cap));
  const Floats size = (1.0f - decay) / (1.0f + decay) * cap;
  return logits < 0.0f ? -size : size;
}

// The row stays in cache, so two passes cost less than one that rescales its sums.
template <typename Pointer, bool kCapped>
void statistics(Pointer row, int64_t columns, int64_t target, float scale, float cap, float* out, int64_t out_stride) {
  const int64_t whole = columns - columns % kLanes, rest = columns - whole;
  Floats peaks = rest ? load_some(row + whole, rest) : all(kLowest);
  for (int64_t column = 0; column < whole; column += kLanes) {
    const Floats values = load(row + column);
    peaks = values > peaks ? values : peaks;
  }
  float peak = kLowest;
  for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  peak = columns ? capped<kCapped>(all(peak), cap)[0] * scale : kLowest;

  double sum = 0, moment = 0;
  for (int64_t start = 0; start < whole; start += kBlock) {
    Floats sums{}, moments{};
    for (int64_t column = start, end = std::min(whole, start + kBlock); column < end; column += kLanes) {
      const Floats shifted = capped<kCapped>(load(row + column), cap) * scale - peak;
      const Floats exponentials = exponential(shifted);
      sums += exponentials;
      moments = multiply_add(exponentials, shifted, moments);
    }
    sum += sum_of(sums);
    moment += sum_of(moments);
  }
  if (rest) {
    const Floats shifted = capped<kCapped>(load_some(row + whole, rest), cap) * scale - peak;
    const Floats exponentials = exponential(shifted);
    sum += sum_of(exponentials, rest);
    moment += sum_of(exponentials * shifted, rest);
  }
  out[0] = peak;
  out[out_stride] = sum;
  out[2 * out_stride] = moment;
  const bool held = 0 <= target && target < columns;
  out[3 * out_stride] = held ? capped<kCapped>(load_some(row + target, 1), cap)[0] * scale : 0.0f;
}

struct Pull {
  float scale, cap, logsumexp, slope, offset, on_target;
};

// p·(slope·log p + offset), with the one-hot term if it is the target's, times the derivative of the cap.
template <bool kCapped, bool kIsTarget = false>
inline Floats gradient_of(Floats logits, const Pull& pull) {
  logits = capped<kCapped>(logits, pull.cap);
  const Floats logprobs = logits * pull.scale - pull.logsumexp;
  Floats gradient = exponential(logprobs) * multiply_add(logprobs, all(pull.slope), all(pull.offset));
  if (kIsTarget) gradient += pull.on_target;
  return kCapped ? gradient * (1.0f - logits * logits * (1 / (pull.cap * pull.cap))) : gradient;
}

template <typename Pointer, bool kCapped>
void gradients(Pointer row, int64_t columns, int64_t target, float scale, float cap, float logsumexp, float entropy,
               float grad_logprob, float grad_entropy) {
  const float on_target = grad_logprob * scale, slope = -grad_entropy * scale;
  const Pull pull{scale, cap, logsumexp, slope, slope * entropy - on_target, on_target};
  const bool held = 0 <= target && target < columns;
  const Floats target_logit = held ? load_some(row + target, 1) : Floats{};
  const int64_t whole = columns - columns % kLanes, rest = columns - whole;
  for (int64_t column = 0; column < whole; column += kLanes) {
    store(row + column, gradient_of<kCapped>(load(row + column), pull));
  }
  if (rest) store_some(row + whole, gradient_of<kCapped>(load_some(row + whole, rest), pull), rest);
  // Computed again, so that bfloat16 is rounded after the two terms have cancelled.
  if (held) store_some(row + target, gradient_of<kCapped, true>(target_logit, pull), 1);
}
