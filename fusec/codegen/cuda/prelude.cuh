// A kernel's source starts with those of these paragraphs that it uses. A paragraph may use the ones above it.
// The functions evaluate all their arguments, as Lanes does, so that all threads reach every shuffle.

using int8 = signed char;

using int16 = short;

using int32 = int;

using int64 = long long;

using uint8 = unsigned char;

using uint16 = unsigned short;

using uint32 = unsigned;

using uint64 = unsigned long long;

using float16 = unsigned short;

using bfloat16 = unsigned short;

using float32 = float;

using float64 = double;

// A launch may start before the kernel ahead of it in the stream has ended.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class To, class From> __device__ inline To bitcast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T> __device__ inline T select(bool condition, T a, T b) { return condition ? a : b; }

// Neither operand is negative, and unsigned division is the quicker.
template <class T, class Divisor> __device__ inline T quotient(T a, Divisor b) {
  return sizeof a > 4 ? T(uint64(a) / uint64(b)) : T(uint32(a) / uint32(b));
}

template <class T, class Divisor> __device__ inline T modulo(T a, Divisor b) {
  return sizeof a > 4 ? T(uint64(a) % uint64(b)) : T(uint32(a) % uint32(b));
}

template <class T> __device__ inline T wrapping_add(T a, T b) { return T(uint64(a) + uint64(b)); }

template <class T> __device__ inline T wrapping_subtract(T a, T b) { return T(uint64(a) - uint64(b)); }

template <class T> __device__ inline T wrapping_multiply(T a, T b) { return T(uint64(a) * uint64(b)); }

__device__ inline float32 float16_to_float32(float16 a) {
  float32 result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(a));
  return result;
}

__device__ inline float16 float32_to_float16(float32 a) {
  float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(a));
  return result;
}

__device__ inline bfloat16 float32_to_bfloat16(float32 a) {
#if __CUDA_ARCH__ >= 800
  bfloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result) : "f"(a));
  return result;
#else
  const uint32 bits = bitcast<uint32>(a);
  return a == a ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
#endif
}

// One instruction at the full rate rounds into the upper half of a word, where the two conversions take a slow one.
__device__ inline float32 rounded_to_bfloat16(float32 a) {
#if __CUDA_ARCH__ >= 800
  uint32 result;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(result) : "f"(a));
  return bitcast<float32>(result);
#else
  return bitcast<float32>(uint32(float32_to_bfloat16(a)) << 16);
#endif
}

__device__ inline float32 maximum_float32(float32 a, float32 b) {
#if __CUDA_ARCH__ >= 800
  float32 result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a > b || a != a ? a : b;
#endif
}

__device__ inline float32 minimum_float32(float32 a, float32 b) {
#if __CUDA_ARCH__ >= 800
  float32 result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a < b || a != a ? a : b;
#endif
}

// The instruction flushes subnormal results to 0. Those of a square root are too small to matter.
__device__ inline float32 quick_exp(float32 a) {
  float32 root;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(a * 0.72134752044f));
  return root * root;
}

__device__ inline uint32 leading_19_bits(float32 a) {
  uint32 result;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(result) : "f"(a));
  return result;
}

template <class T> __device__ inline uint32 word_at(const T* registers) {
  uint32 word;
  memcpy(&word, registers, 4);
  return word;
}

template <class T> __device__ inline void set_word(T* registers, uint32 word) { memcpy(registers, &word, 4); }

template <class T> __device__ inline T load_if(bool mask, const T* from) { return mask ? *from : T(); }

template <class T, class Value> __device__ inline void store_if(bool mask, T* to, Value value) {
  if (mask) *to = value;
}

// Adjacent elements that move as one. Narrow ones stay packed in words, which spares shuffling their bytes.
template <class T, int N, bool = (sizeof(T) < 4 && N * sizeof(T) >= 4)> struct alignas(N * sizeof(T)) Run { T at[N]; };
template <class T, int N> struct alignas(N * sizeof(T)) Run<T, N, true> { uint32 at[N * sizeof(T) / 4]; };

template <int N, class T> __device__ inline Run<T, N>* as_run(T* first) { return (Run<T, N>*)first; }

template <int N, class T> __device__ inline Run<T, N> pack(const T* registers) {
  Run<T, N> run;
  constexpr int step = sizeof run.at[0] / sizeof(T);
#pragma unroll
  for (int i = 0; i < N / step; i++) {
    if constexpr (step > 1) run.at[i] = word_at(&registers[i * step]);
    else run.at[i] = registers[i];
  }
  return run;
}

template <int N, class T> __device__ inline void unpack(T* registers, Run<T, N> run) {
  constexpr int step = sizeof run.at[0] / sizeof(T);
#pragma unroll
  for (int i = 0; i < N / step; i++) {
    if constexpr (step > 1) set_word(&registers[i * step], run.at[i]);
    else registers[i] = run.at[i];
  }
}

// The same place in the shared memory of another block of the cluster.
template <class T> __device__ inline T* in_peer(T* own, int32 rank) {
  T* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own), "r"(rank));
  return theirs;
}

// The load is predicated by hand, because loads behind branches would wait for each other. It must stay after the
// wait for earlier kernels. NVVM keeps it there because it is volatile, and ptxas because it is coherent: `.nc` would
// promise that nothing writes the data once this kernel has started, which may be before the last one ends.
template <int N, class T> __device__ inline Run<T, N> fetch_if(bool mask, const T* from) {
#define FETCH(what, ...) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global." what ", [%2];}" \
               : __VA_ARGS__ : "l"(from), "r"(+mask))
  uint64 wide[2] = {};
  uint32 narrow[2] = {};
  constexpr int bytes = N * sizeof(T);
  if (bytes == 16) FETCH("v2.b64 {%0, %1}", "+l"(wide[0]), "+l"(wide[1]));
  if (bytes == 8) FETCH("b64 %0", "+l"(wide[0]), "=l"(wide[1]));
  if (bytes == 4) FETCH("b32 %0", "+r"(narrow[0]), "=r"(narrow[1]));
  if (bytes == 2) FETCH("u16 %0", "+r"(narrow[0]), "=r"(narrow[1]));
  if (bytes == 1) FETCH("u8 %0", "+r"(narrow[0]), "=r"(narrow[1]));
  Run<T, N> run;
  memcpy(&run, bytes < 8 ? (void*)narrow : (void*)wide, bytes);
  return run;
}

__device__ inline void prefetch_if(bool mask, const void* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}" :: "l"(from), "r"(+mask));
}

// Where it is not wanted it does nothing. Where the mask is false, it reads no bytes and writes zeros.
template <int N, class T> __device__ inline void copy_async(bool wanted, bool mask, T* to, const T* from) {
#define COPY(cache) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p cp.async." cache ".shared.global [%0], [%1], %2, %3;}" \
               :: "r"(uint32(__cvta_generic_to_shared(to))), "l"(from), "n"(bytes), "r"(mask ? bytes : 0), "r"(+wanted))
  constexpr int bytes = N * sizeof(T);
  if constexpr (bytes == 16) COPY("cg"); else COPY("ca");
}

template <int N, bool transposed, class T> __device__ inline void load_matrices(T* registers, const T* row) {
#define LOAD(what) \
  asm volatile("ldmatrix.sync.aligned.m8n8.shared.b16" what ", [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) \
               : "r"(uint32(__cvta_generic_to_shared(row))) : "memory")
#define LOAD_EITHER_WAY(what) if constexpr (transposed) LOAD(".trans" what); else LOAD(what)
  uint32 words[4];
  if constexpr (N == 1) { LOAD_EITHER_WAY(".x1 {%0}"); }
  if constexpr (N == 2) { LOAD_EITHER_WAY(".x2 {%0, %1}"); }
  if constexpr (N == 4) { LOAD_EITHER_WAY(".x4 {%0, %1, %2, %3}"); }
#pragma unroll
  for (int i = 0; i < N; i++) set_word(&registers[i * 4 / sizeof(T)], words[i]);
}

struct alignas(64) TensorMap { uint64 words[16]; };

__device__ inline uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <int stages> __device__ inline void open_signals(uint64* signals) {
  if (threadIdx.x < stages) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(shared_address(&signals[threadIdx.x])) : "memory");
    signals[stages + threadIdx.x] = 0;
  }
}

// It is true in one thread of the last warp to come. The count then starts again.
__device__ inline bool departs_last(uint64* departures) {
  const uint32 others = blockDim.x / 32 - 1;
  return threadIdx.x % 32 == 0 && atomicInc((uint32*)departures, others) == others;
}

__device__ inline void expect_bytes(uint64* arrivals, uint32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(arrivals)), "r"(bytes) : "memory");
}

template <int N> __device__ inline void copy_box(void* to, const TensorMap& from, uint64* arrivals, const int32 (&at)[N]) {
#define COPY_BOX(rank, corner) \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes " \
               "[%0], [%1, {" corner "}], [%2];" \
               :: "r"(shared_address(to)), "l"(&from), "r"(shared_address(arrivals)), \
                  "r"(at[0]), "r"(at[1]), "r"(at[2 % N]), "r"(at[3 % N]), "r"(at[4 % N]) : "memory")
  if constexpr (N == 2) COPY_BOX("2d", "%3, %4");
  if constexpr (N == 3) COPY_BOX("3d", "%3, %4, %5");
  if constexpr (N == 4) COPY_BOX("4d", "%3, %4, %5, %6");
  if constexpr (N == 5) COPY_BOX("5d", "%3, %4, %5, %6, %7");
}

__device__ inline void await_arrival(uint64* arrivals, uint32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               :: "r"(shared_address(arrivals)), "r"(parity) : "memory");
}

// Tells a warpgroup's instruction where a swizzled matrix starts, how far apart its panels and its groups of 8 rows
// are, and how wide its rows are. The first three count 16 bytes.
template <int width, int stride, class T> __device__ inline uint64 descriptor(const T* first) {
  constexpr uint32 row = width * sizeof(T), swizzle = row == 128 ? 1 : row == 64 ? 2 : 3;
  const uint32 low = shared_address(first) / 16 + (stride * sizeof(T) / 16 << 16);
  return low | uint64(8 * row / 16 | swizzle << 30) << 32;
}

// The branch is never taken. Within a basic block, ptxas moves a pair of conversions of the sums above the wait, and
// then finds that it must serialise all products.
template <int pending> __device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
  if (pending == 0 && gridDim.y > 1) __trap();
}

// Keeps the compiler from moving the uses of these registers across a fence or a wait.
template <int N, class T> __device__ inline void pin(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4 / sizeof(T)) {
    if constexpr (sizeof(T) == 4) {
      asm volatile("" : "+f"(registers[i]) :: "memory");
    } else {
      uint32 word = word_at(&registers[i]);
      asm volatile("" : "+r"(word) :: "memory");
      set_word(&registers[i], word);
    }
  }
}
