// A communicator's members meet through files in the job's folder.
#pragma once

#include <map>
#include <string>

#include "stream.h"

struct Communicator {
  // Returns once every member has joined, and the set-up has taken its time.
  static Communicator* join(const std::string& name, int size, int rank);

  // The next key in a channel. Members that make the same calls get the same keys.
  std::string nextKey(const std::string& channel);
  void post(const std::string& key, const std::string& data) const;
  // Waits for a member's post. After an abort, it is empty.
  std::string fetch(const std::string& key, int member) const;

  const std::string name;
  const int size;
  const int rank;
  std::atomic<bool> aborted = false;
  // NCCL runs one communicator's kernels in order, whatever their streams.
  std::atomic<Mark> endOfLastKernel;
  std::map<std::string, long> keysGiven;
};
