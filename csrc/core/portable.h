// What code shared by the GPU's compilers and the host's uses in place of the standard library.
#pragma once

// A GPU's compiler reads a file once for the host and once for each GPU. FO_GPU_COMPILER is defined
// each time, and FO_ON_GPU only for a GPU. Nothing else outside vendor/ may ask which compiler it
// is.
#if defined(__CUDACC__) || defined(__HIP__)
#define FO_GPU_COMPILER
#endif
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define FO_ON_GPU
#endif

#if defined(FO_GPU_COMPILER)
#define FO_INLINE __host__ __device__ __forceinline__
#else
// Forced, so that no copy built for one instruction set is left for the linker to share.
#define FO_INLINE inline __attribute__((always_inline))
#endif

#if defined(FO_ON_GPU)
#define FO_UNROLL _Pragma("unroll")
// Scalar code is no faster for being unrolled, and takes much longer to compile.
#elif defined(FO_GPU_COMPILER) || defined(FO_ISA_scalar)
#define FO_UNROLL
#else
#define FO_UNROLL _Pragma("GCC unroll 16")
#endif

// For a loop over a GPU thread's registers that is too long to unroll on a CPU.
#if defined(FO_ON_GPU)
#define FO_UNROLL_ON_GPU FO_UNROLL
#else
#define FO_UNROLL_ON_GPU
#endif

namespace fo {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <class To, class From>
FO_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#if defined(FO_ON_GPU)
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

template <class T>
FO_INLINE void zero(T& object) {
#if defined(FO_ON_GPU)
  memset(&object, 0, sizeof(T));
#else
  __builtin_memset(static_cast<void*>(&object), 0, sizeof(T));
#endif
}

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <bool kCondition, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kCondition, class A, class B>
using Choose = typename Choice<kCondition, A, B>::Type;

template <class T, int N>
struct Pack {
  T items[N];

  FO_INLINE T& operator[](int index) { return items[index]; }
  FO_INLINE const T& operator[](int index) const { return items[index]; }
};

template <class... Types>
struct List {};

template <class First, class... Rest>
struct Joining {
  using Type = First;
};
template <class... A, class... B, class... Rest>
struct Joining<List<A...>, List<B...>, Rest...> : Joining<List<A..., B...>, Rest...> {};
template <class... Lists>
using Joined = typename Joining<Lists...>::Type;

template <class... Types>
constexpr int count_of(List<Types...>) {
  return sizeof...(Types);
}

template <class T, class First, class... Rest>
constexpr int index_in(List<First, Rest...>) {
  if constexpr (kSame<T, First>) {
    return 0;
  } else {
    return 1 + index_in<T>(List<Rest...>{});
  }
}

}  // namespace fo
