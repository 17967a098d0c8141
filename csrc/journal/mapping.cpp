#include "journal/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <system_error>

namespace commtrace {

// Entries are reused and never freed, so the handler can walk their list without a lock.
struct Mapping::Entry {
  std::atomic<File*> file{nullptr};  // null while the entry is free
  std::atomic<char*> begin{nullptr};
  std::atomic<size_t> size{0};
  Entry* next = nullptr;
};

namespace {

std::atomic<Mapping::Entry*> mappings{nullptr};
// The handler that was in place before ours.
std::atomic<const struct sigaction*> displaced{nullptr};

Mapping::Entry* takeEntry(File& file) {
  for (auto* entry = mappings.load(); entry != nullptr; entry = entry->next) {
    if (File* free = nullptr; entry->file.compare_exchange_strong(free, &file)) {
      return entry;
    }
  }
  auto* entry = new Mapping::Entry{&file};
  while (!mappings.compare_exchange_weak(entry->next, entry)) {
  }
  return entry;
}

bool rescue(const char* address) {
  for (auto* entry = mappings.load(); entry != nullptr; entry = entry->next) {
    char* const begin = entry->begin;
    if (begin != nullptr && address >= begin && address < begin + entry->size) {
      File& file = *entry->file;
      file.faulted = true;
      file.writable = false;
      return mmap(begin, entry->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                  0) == begin;
    }
  }
  return false;
}

// The displaced handler may have displaced ours in its turn, and hand the signal back: by raising it, by
// calling us, or by returning to the same fault.
bool cameBack(const siginfo_t& info) {
  static std::atomic<void*> lastAddress{nullptr};
  static std::atomic<int> repeats{0};
  repeats = lastAddress.exchange(info.si_addr) == info.si_addr ? repeats + 1 : 0;
  return (info.si_code == SI_TKILL && info.si_pid == getpid()) || (info.si_code > 0 && repeats > 8);
}

void onBusError(int number, siginfo_t* info, void* context) {
  const bool isFault = info->si_code > 0;
  if (isFault && rescue(static_cast<const char*>(info->si_addr))) {
    return;
  }
  const struct sigaction& next = *displaced;
  if (next.sa_handler == SIG_IGN && !isFault) {
    return;
  }
  if (next.sa_handler == SIG_DFL || next.sa_handler == SIG_IGN || cameBack(*info)) {
    signal(number, SIG_DFL);
    raise(number);
  } else if (next.sa_flags & SA_SIGINFO) {
    next.sa_sigaction(number, info, context);
  } else {
    next.sa_handler(number);
  }
}

}  // namespace

void Mapping::keepHandlerFirst() {
  struct sigaction current{};
  if (sigaction(SIGBUS, nullptr, &current) != 0 || current.sa_sigaction == onBusError) {
    return;
  }
  displaced = new struct sigaction(current);
  struct sigaction ours{};
  ours.sa_sigaction = onBusError;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK | (current.sa_flags & SA_RESTART);
  sigaction(SIGBUS, &ours, nullptr);
}

Mapping::Mapping(File& file, uint64_t offset, size_t size) {
  const uint64_t lead = offset % getpagesize();
  void* begin = mmap(nullptr, lead + size, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor,
                     static_cast<off_t>(offset - lead));
  if (begin == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category());
  }
  entry_ = takeEntry(file);
  entry_->size = lead + size;
  entry_->begin = static_cast<char*>(begin);
  data_ = static_cast<char*>(begin) + lead;
#ifdef MADV_POPULATE_WRITE
  madvise(begin, lead + size, MADV_POPULATE_WRITE);
#endif
}

Mapping::~Mapping() {
  munmap(entry_->begin.exchange(nullptr), entry_->size);
  entry_->file = nullptr;
}

}  // namespace commtrace
