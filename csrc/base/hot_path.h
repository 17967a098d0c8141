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
// For cache misses and errors. The branches that lead to it move out of the way too.
#define COMMTRACE_RARE [[gnu::cold, gnu::noinline]]
