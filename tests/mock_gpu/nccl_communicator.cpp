#include "nccl_communicator.h"

#include <cstdio>
#include <fstream>
#include <sstream>

#include "job.h"

namespace {
constexpr long kSetUpNs = 100'000'000;
constexpr long kAbortNs = 50'000'000;
constexpr long kPollNs = 200'000;

struct UniqueId {
  char text[128];
};

std::string postPath(const Communicator& comm, const std::string& key, int member) {
  return jobFile(comm.name + "." + key + "." + std::to_string(member));
}
}  // namespace

Communicator* Communicator::join(const std::string& name, int size, int rank) {
  auto* comm = new Communicator{name, size, rank};
  comm->post("init", "");
  for (int member = 0; member < size; ++member) {
    comm->fetch("init", member);
  }
  sleepNs(kSetUpNs);
  return comm;
}

std::string Communicator::nextKey(const std::string& channel) {
  return channel + "." + std::to_string(keysGiven[channel]++);
}

void Communicator::post(const std::string& key, const std::string& data) const {
  const std::string path = postPath(*this, key, rank), unfinished = path + "~";
  std::ofstream(unfinished, std::ios::binary) << data;
  std::rename(unfinished.c_str(), path.c_str());
}

std::string Communicator::fetch(const std::string& key, int member) const {
  for (; !aborted; sleepNs(kPollNs)) {
    if (const std::ifstream file{postPath(*this, key, member)}) {
      return (std::ostringstream() << file.rdbuf()).str();
    }
  }
  return "";
}

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  std::snprintf(id->text, sizeof id->text, "%d-%ld", getpid(), unixNs());
  return 0;
}

int ncclCommInitRank(Communicator** comm, int size, UniqueId id, int rank) {
  *comm = Communicator::join(id.text, size, rank);
  return 0;
}

int ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank) {
  return ncclCommInitRank(comm, size, id, rank);
}

int ncclCommSplit(Communicator* parent, int color, int key, Communicator** comm) {
  const std::string split = parent->nextKey("split");
  parent->post(split, std::to_string(color) + " " + std::to_string(key));
  int size = 0, rank = 0;
  for (int member = 0; member < parent->size; ++member) {
    int itsColor, itsKey;
    if (std::istringstream(parent->fetch(split, member)) >> itsColor >> itsKey && itsColor == color) {
      ++size;
      rank += std::pair(itsKey, member) < std::pair(key, parent->rank);
    }
  }
  const std::string name = parent->name + split + "c" + std::to_string(color);
  *comm = color < 0 ? nullptr : Communicator::join(name, size, rank);
  return 0;
}

int ncclCommCount(Communicator* comm, int* size) {
  *size = comm->size;
  return 0;
}

int ncclCommUserRank(Communicator* comm, int* rank) {
  *rank = comm->rank;
  return 0;
}

int ncclCommGetAsyncError(Communicator*, int* error) {
  *error = 0;
  return 0;
}

int ncclCommAbort(Communicator* comm) {
  comm->aborted = true;
  await(comm->endOfLastKernel);
  sleepNs(kAbortNs);
  return 0;
}

int ncclCommDestroy(Communicator* comm) {
  await(comm->endOfLastKernel);
  return 0;
}

int ncclCommFinalize() { return 0; }
int ncclCommRegister() { return 0; }
int ncclCommDeregister() { return 0; }
}
