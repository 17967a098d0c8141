// The bytes of a journal, as docs/journal-format.md describes them. Any change needs a new version.
#pragma once

#include <cstddef>
#include <cstdint>

namespace commtrace::format {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "journals are little-endian");

constexpr char kMagic[8] = {'C', 'O', 'M', 'M', 'T', 'R', 'C', '\n'};
constexpr uint32_t kVersion = 2;

// Names a definition. Each kind counts from 1, and 0 is null.
using Id = uint32_t;

enum class State : uint32_t { Open, Closed, Raised, Stopped };
enum class Stream : uint32_t {
  Unused,
  Collectives,
  Redistributions,
  Steps,
  Attachments,
  Definitions,
  Replays,
  StreamWaits,
  Spans,
  Samples,
  History
};
// A rank that writes only to these is making no progress.
constexpr bool isAside(Stream stream) { return stream == Stream::Spans || stream == Stream::Samples; }

enum class SpanKind : uint8_t { Forward, Backward, Optimizer, Collection, Data };
constexpr size_t kSpanKinds = 5;
enum class Status : uint8_t { Pending, Done, Failed };
enum class Attachment : uint16_t {
  Bytes = 3,
  Error,
  Shape,
  Stacks,
  ReplaySeqs,
  ReplayTimes,
  ReplayError,
  Event,
  Splits
};
enum class Definition : uint16_t { String = 1, Group, Stack, Context, Site, Layout, GroupStart, Graph, Note };
enum class Kept : uint16_t { Summaries = 1, Totals };

enum Flag : uint32_t {
  kExplicitStep = 1 << 0,
  kDoneExact = 1 << 1,
  kDeviceTimed = 1 << 2,
  kWaiting = 1 << 3,
  kAbandoned = 1 << 4,
  kUntimed = 1 << 5,
};

// Above its flags, a collective has the layout of its redistribution.
constexpr int kLayoutShift = 8;
constexpr Id kAnyLayout = (1 << 24) - 1;

constexpr size_t kMostEvenSplits = 1 << 20;

constexpr size_t kStreams = 16;

struct Header {
  char magic[8];
  uint32_t version;
  uint32_t chunkSize;
  int32_t rank;
  int32_t worldSize;
  State state;
  uint32_t flags;
  int64_t start;
  int64_t startUnix;
  int64_t heartbeat;
  int64_t heartbeatPeriod;
  int64_t stallAfter;
  uint64_t chunks;
  uint64_t maxSize;
  uint64_t written[kStreams];
  uint64_t dropped[kStreams];
  char message[680];
  char process[3072];
};
static_assert(sizeof(Header) == 4096 && offsetof(Header, message) == 344);

struct ChunkHeader {
  Stream stream;
  uint32_t used;
  uint64_t serial;
  uint64_t firstId;
  uint64_t reserved;
};
static_assert(sizeof(ChunkHeader) == 32);

struct Collective {
  static constexpr Stream kStream = Stream::Collectives;
  int64_t issue;
  int64_t start;
  int64_t done;
  int64_t wait;
  int64_t blocked;
  int64_t inNumel;
  int64_t outNumel;
  int64_t seq;
  int64_t redistribution;
  Id site;
  Id context;
  int32_t peer;
  int32_t tag;
  uint32_t step;
  uint32_t thread;
  Status status;
  uint8_t padding;
  uint16_t stream;
  uint32_t flags;
};
static_assert(sizeof(Collective) == 104);

struct Redistribution {
  static constexpr Stream kStream = Stream::Redistributions;
  static constexpr int16_t kShapeUnknown = -1;
  static constexpr int16_t kShapeAttached = -2;
  static constexpr size_t kInlineDimensions = 6;
  int64_t start;
  int64_t end;
  int64_t inputId;
  int64_t outputId;
  int64_t inputVersion;
  Id layout;
  Id context;
  uint32_t step;
  uint32_t thread;
  uint32_t inputDigest;
  Status status;
  uint8_t flags;
  int16_t dimensions;
  uint32_t shape[kInlineDimensions];
};
static_assert(sizeof(Redistribution) == 88);

struct Step {
  static constexpr Stream kStream = Stream::Steps;
  int64_t start;
  int64_t end;
  uint32_t number;
  uint32_t flags;
};
static_assert(sizeof(Step) == 24);

struct Replay {
  static constexpr Stream kStream = Stream::Replays;
  int64_t issue;
  int64_t start;
  int64_t done;
  int64_t collectivesBefore;
  int64_t redistributionsBefore;
  int64_t replayedCollectivesBefore;
  int64_t replayedRedistributionsBefore;
  int64_t firstTensor;
  Id graph;
  Id context;
  uint32_t step;
  uint32_t thread;
  Status status;
  uint8_t padding;
  uint16_t stream;
  uint32_t flags;
};
static_assert(sizeof(Replay) == 88);

struct StreamWait {
  static constexpr Stream kStream = Stream::StreamWaits;
  int64_t asked;
  int64_t reached;
  int64_t collective;
  uint32_t step;
  uint32_t thread;
  uint32_t stream;
  uint32_t flags;
};
static_assert(sizeof(StreamWait) == 40);

struct Span {
  static constexpr Stream kStream = Stream::Spans;
  int64_t start;
  int64_t end;
  Id source;
  Id module;
  uint32_t step;
  uint32_t thread;
  int32_t microbatch;
  int16_t stage;
  SpanKind kind;
  uint8_t flags;
};
static_assert(sizeof(Span) == 40);

struct Sample {
  static constexpr Stream kStream = Stream::Samples;
  int64_t time;
  int64_t cpu;
  int64_t read;
  int64_t written;
  uint32_t thread;
  uint32_t padding;
};
static_assert(sizeof(Sample) == 40);

// The start of an event's attachment. A JSON object follows.
struct EventHead {
  uint32_t step;
  uint32_t thread;
  uint32_t flags;
};

struct Fragment {
  static constexpr uint16_t kFirst = 1;
  static constexpr uint16_t kLast = 2;
  uint32_t length;
  uint16_t kind;
  uint16_t flags;
  int64_t key;
};
static_assert(sizeof(Fragment) == 16);

// Stores `value` after everything written before it, for readers of a live file.
template <class T>
void publish(T& field, T value) {
  __atomic_store(&field, &value, __ATOMIC_RELEASE);
}

}  // namespace commtrace::format
