// Both C and C++ include this.
#pragma once

#include <stdint.h>

static inline uint64_t mixHash(uint64_t hash, uint64_t word) {
  const unsigned __int128 product = (unsigned __int128)(hash ^ word) * 0x9e3779b97f4a7c15;
  return (uint64_t)product ^ (uint64_t)(product >> 64);
}
