#pragma once

#if defined(__CUDACC__)
#define PTQ_INLINE __device__ __forceinline__
#elif defined(_MSC_VER)
#define PTQ_INLINE __forceinline
#else
#define PTQ_INLINE inline __attribute__((always_inline))
#endif
