// A kernel holds its stream until every member has entered, and then for as long as its bytes take.
#pragma once

#include <string>
#include <vector>

#include "nccl_communicator.h"

struct Call {
  std::string op;
  Communicator* comm;
  void* stream;
  const void* in;
  void* out;
  size_t bytes;
  // The other end of a message, or the member whose input is the result; otherwise -1.
  int peer;
};

// Calls on one communicator become one kernel, in the first call's stream.
void launchNcclKernel(const std::vector<Call>& calls);
