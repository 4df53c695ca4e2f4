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

template <class T> __device__ inline T load_if(bool mask, const T* from) { return mask ? *from : T(); }

template <class T, class Value> __device__ inline void store_if(bool mask, T* to, Value value) {
  if (mask) *to = value;
}

// Adjacent elements that move as one.
template <class T, int N> struct alignas(N * sizeof(T)) Run { T at[N]; };

template <int N, class T> __device__ inline Run<T, N>* as_run(T* first) { return (Run<T, N>*)first; }

template <int N, class T> __device__ inline Run<T, N> pack(bool mask, const T* registers) {
  Run<T, N> run;
#pragma unroll
  for (int i = 0; i < N; i++) run.at[i] = mask ? registers[i] : T();
  return run;
}

template <int N, class T> __device__ inline void unpack(T* registers, Run<T, N> run) {
#pragma unroll
  for (int i = 0; i < N; i++) registers[i] = run.at[i];
}

// Through the read-only cache. Predicated by hand: behind branches, loads would wait for each other.
template <int N, class T> __device__ inline Run<T, N> fetch_if(bool mask, const T* from) {
#define FETCH(what, ...) \
  asm("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.nc." what ", [%2];}" : __VA_ARGS__ : "l"(from), "r"(+mask))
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

// Where it is not wanted it does nothing. Where the mask is false, it reads no bytes and writes zeros.
template <int N, class T> __device__ inline void copy_async(bool wanted, bool mask, T* to, const T* from) {
#define COPY(cache) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p cp.async." cache ".shared.global [%0], [%1], %2, %3;}" \
               :: "r"(uint32(__cvta_generic_to_shared(to))), "l"(from), "n"(bytes), "r"(mask ? bytes : 0), "r"(+wanted))
  constexpr int bytes = N * sizeof(T);
  if constexpr (bytes == 16) COPY("cg"); else COPY("ca");
}
