#include "python/thread_stacks.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstring>
#include <string_view>

#include "python/frames.h"

namespace commtrace {
namespace {

// Passes memory through a pipe, because write() reports a bad address where a load would crash.
class CarefulReader {
 public:
  CarefulReader() { open_ = pipe2(pipe_, O_CLOEXEC | O_NONBLOCK) == 0; }
  CarefulReader(const CarefulReader&) = delete;
  ~CarefulReader() {
    if (open_) {
      close(pipe_[0]);
      close(pipe_[1]);
    }
  }

  bool copy(void* to, const void* from, size_t size) const {
    for (size_t done = 0; done < size;) {
      const size_t part = std::min<size_t>(size - done, PIPE_BUF);
      // A sanitizer's write() would check the address, which may well be stale.
      const ssize_t moved =
          open_ ? syscall(SYS_write, pipe_[1], static_cast<const char*>(from) + done, part) : -1;
      if (moved <= 0 || read(pipe_[0], static_cast<char*>(to) + done, moved) != moved) {
        return false;
      }
      done += moved;
    }
    return true;
  }

  std::string bytes(const void* object) const {
    PyVarObject head;
    if (!copy(&head, object, sizeof(head)) || head.ob_base.ob_type != &PyBytes_Type) {
      return {};
    }
    return payload(object, offsetof(PyBytesObject, ob_sval), head.ob_size);
  }

  std::string text(const void* object) const {
    PyASCIIObject head;
    if (!copy(&head, object, sizeof(head)) || head.ob_base.ob_type != &PyUnicode_Type ||
        !head.state.compact) {
      return {};
    }
    const size_t width = head.state.kind;
    if (width != 1 && width != 2 && width != 4) {
      return {};
    }
    const size_t start = head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
    const std::string units = payload(object, start, head.length * width);
    std::string utf8;
    for (size_t at = 0; at + width <= units.size(); at += width) {
      uint32_t point = 0;
      std::memcpy(&point, &units[at], width);
      appendUtf8(utf8, point);
    }
    return utf8;
  }

 private:
  std::string payload(const void* object, size_t start, size_t size) const {
    std::string value(size <= (1 << 20) ? size : 0, '\0');
    return copy(value.data(), static_cast<const char*>(object) + start, value.size()) ? value : std::string();
  }

  static void appendUtf8(std::string& text, uint32_t point) {
    if (point < 0x80) {
      text += point == 0 ? '?' : static_cast<char>(point);
      return;
    }
    const int tail = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    text += static_cast<char>((0xff80 >> tail) | (point >> (6 * tail)));
    for (int shift = 6 * (tail - 1); shift >= 0; shift -= 6) {
      text += static_cast<char>(0x80 | ((point >> shift) & 0x3f));
    }
  }

  int pipe_[2] = {-1, -1};
  bool open_;
};

// PyCode_Addr2Line would trust the table, and this one may have been freed while it was copied.
int64_t lineAt(std::string_view table, int64_t line, int offset) {
  size_t at = 0;
  int64_t end = 0;
#if PY_VERSION_HEX < 0x030B0000
  // Pairs of bytes: the length of a range, and the change of line, where -128 means that it has none.
  for (; at + 1 < table.size() && end <= offset; at += 2) {
    const auto change = static_cast<int8_t>(table[at + 1]);
    end += static_cast<uint8_t>(table[at]);
    line += change == -128 ? 0 : change;
  }
#else
  // An entry's first byte has the top bit set, then four bits of kind and three of length in code units.
  while (at < table.size() && end <= offset) {
    const auto first = static_cast<uint8_t>(table[at++]);
    const int kind = (first >> 3) & 15;
    end += 2 * ((first & 7) + 1);
    if (kind >= 10 && kind <= 12) {
      line += kind - 10;
    } else if (kind == 13 || kind == 14) {
      int64_t change = 0;
      for (int shift = 0; at < table.size() && shift < 36; shift += 6) {
        const auto part = static_cast<uint8_t>(table[at++]);
        change |= int64_t{part & 63} << shift;
        if (!(part & 64)) {
          break;
        }
      }
      line += (change & 1) ? -(change >> 1) : change >> 1;
    }
    while (at < table.size() && !(table[at] & 0x80)) {
      ++at;
    }
  }
#endif
  return line;
}

struct StackWalk {
  CarefulReader reader;
  std::string stacks;
};

}  // namespace

std::string readThreadStacks() {
  StackWalk walk;
  commtraceAllFrames(
      [](void* context, void* to, const void* from, size_t size) -> int {
        return static_cast<StackWalk*>(context)->reader.copy(to, from, size);
      },
      [](void* context, const CommtraceForeignFrame* frame) {
        auto& [reader, stacks] = *static_cast<StackWalk*>(context);
        const int64_t line = lineAt(reader.bytes(frame->lineTable), frame->firstLine, frame->offset);
        for (const std::string& field : {std::to_string(frame->thread), reader.text(frame->filename),
                                         std::to_string(line), reader.text(frame->function)}) {
          stacks.append(field).push_back('\0');
        }
      },
      &walk);
  return std::move(walk.stacks);
}

}  // namespace commtrace
