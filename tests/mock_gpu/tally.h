// Counts the CUDA calls of each thread by name, if MOCK_GPU_TALLY is 1.
#pragma once

// Every function that the mock exports for CUDA begins with tally(__func__).
void tally(const char* function);

#define SUCCEEDS(name) \
  int name() {         \
    tally(#name);      \
    return 0;          \
  }

#define ANSWERS(name, value) \
  int name(int* answer) {    \
    tally(#name);            \
    *answer = value;         \
    return 0;                \
  }
