#include "python/describer.h"

#include <cstdio>
#include <cstring>
#include <utility>

namespace commtrace {

void Describer::attach(py::object describer) {
  // A function of torch's own extension module, which lasts as long as the process.
  setEvalFrame_ = describer.attr("set_eval_frame").ptr();
  // Without it, no question can be hidden from Dynamo, so none is asked.
  if (!setEvalFrame_.is_none()) {
    describer_ = describer.release();
  }
}

void Describer::detach() { std::exchange(describer_, py::handle()).dec_ref(); }

Describer::HiddenFromDynamo::HiddenFromDynamo(py::handle setEvalFrame)
    : setEvalFrame_(setEvalFrame), previous_(setEvalFrame(py::none())) {}

Describer::HiddenFromDynamo::~HiddenFromDynamo() {
  if (!previous_.is_none()) {
    Py_XDECREF(PyObject_CallOneArg(setEvalFrame_.ptr(), previous_.ptr()));
  }
}

void Describer::warn(const char* error) {
  if (!std::exchange(warned_, true)) {
    std::fprintf(stderr, "commtrace: warning: some causes will be missing, and the job goes on: %.*s\n",
                 static_cast<int>(std::strcspn(error, "\n")), error);
  }
}

}  // namespace commtrace
