// Between two collectives, Python fills the processor's caches and branch predictors with its own code. What
// the tracer costs is then set by the lines that it touches and the jumps that it takes, far more than by its
// instructions. So each path that every call takes is compiled into one straight run, and these are kept
// together.
#pragma once

// Inlines everything that it calls. Whatever is large must be marked with one of the others, or the compiler
// takes many minutes.
#define COMMTRACE_HOT [[gnu::hot, gnu::flatten, gnu::noinline]]
// For what only some calls need.
#define COMMTRACE_APART [[gnu::noinline]]
// For first sights and failures. The branches that lead to it move out of the way too.
#define COMMTRACE_RARE [[gnu::cold, gnu::noinline]]

// libstdc++ asks at each copy of a shared_ptr whether the process has one thread, and lays the code out for
// that case. A traced process never has, and the question adds a tenth to what tracing costs. The build
// includes this file first.
#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
constexpr char kCommtraceSingleThreaded = 0;
#define __libc_single_threaded kCommtraceSingleThreaded
#endif
