// The head's row kernels for CPU. kernels/head/rows.py defines what they compute.
// The interface is plain C, so one build serves every version of torch and Python.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace {

struct Bfloat16 {
  uint16_t bits;
};

namespace portable {
constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(16)));
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#include "rows_simd.h"
}  // namespace portable

#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma")
#endif
namespace avx2 {
constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(32)));
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#include "rows_simd.h"
}  // namespace avx2
#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#else
namespace avx2 = portable;
#endif

}  // namespace

extern "C" {

struct Logits {
  void* data;
  int64_t rows, columns, row_stride;
  const int64_t* targets;  // outside [0, columns) where another shard holds the target
  float scale, cap;  // a cap of 0 is none
  bool bfloat16;
};

// Raise it with any change to the interface, so that a stale build is never called.
int interface_version() { return 2; }

bool has_avx2() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

}  // extern "C"

namespace {

// One thread does a whole row, so the result does not depend on the number of threads.
template <typename Visit>
void for_each_row(const Logits& logits, int threads, Visit visit) {
#pragma omp parallel for num_threads(threads) schedule(static) if (logits.rows * logits.columns > 32768)
  for (int64_t row = 0; row < logits.rows; ++row) {
    const auto visit_values = [&](auto* values) {
      logits.cap ? visit(row, values, std::true_type{}) : visit(row, values, std::false_type{});
    };
    if (logits.bfloat16) {
      visit_values(static_cast<Bfloat16*>(logits.data) + row * logits.row_stride);
    } else {
      visit_values(static_cast<float*>(logits.data) + row * logits.row_stride);
    }
  }
}

}  // namespace

extern "C" {

// `statistics` is [4, rows].
void row_statistics(const Logits* logits, float* statistics, int threads, bool use_avx2) {
  for_each_row(*logits, threads, [&](int64_t row, auto* values, auto is_capped) {
    using Pointer = decltype(values);
    constexpr bool kCapped = decltype(is_capped)::value;
    const auto kernel = use_avx2 ? avx2::statistics<Pointer, kCapped> : portable::statistics<Pointer, kCapped>;
    kernel(values, logits->columns, logits->targets[row], logits->scale, logits->cap, statistics + row, logits->rows);
  });
}

// `grad_entropy` may be null.
void row_gradients(const Logits* logits, const float* logsumexp, const float* entropy, const float* grad_logprobs,
                   const float* grad_entropy, int threads, bool use_avx2) {
  for_each_row(*logits, threads, [&](int64_t row, auto* values, auto is_capped) {
    using Pointer = decltype(values);
    constexpr bool kCapped = decltype(is_capped)::value;
    const auto kernel = use_avx2 ? avx2::gradients<Pointer, kCapped> : portable::gradients<Pointer, kCapped>;
    kernel(values, logits->columns, logits->targets[row], logits->scale, logits->cap, logsumexp[row], entropy[row],
           grad_logprobs[row], grad_entropy ? grad_entropy[row] : 0.0f);
  });
}

}  // extern "C"
