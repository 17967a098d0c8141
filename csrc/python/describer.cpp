#include "python/describer.h"

#include <cstdio>
#include <cstring>
#include <utility>

namespace commtrace {

void Describer::attach(py::object describer) {
  // A function of torch's own extension module, which lasts as long as the process.
  setEvalFrame_ = describer.attr("set_eval_frame").ptr();
  describer_ = describer.release();
}

void Describer::detach() { std::exchange(describer_, py::handle()).dec_ref(); }

Describer::HiddenFromDynamo::HiddenFromDynamo(py::handle setEvalFrame)
    : setEvalFrame_(setEvalFrame), previous_(setEvalFrame(py::none())) {}

Describer::HiddenFromDynamo::~HiddenFromDynamo() {
  if (!previous_.is_none()) {
    Py_XDECREF(PyObject_CallOneArg(setEvalFrame_.ptr(), previous_.ptr()));
  }
}

bool Describer::isTheJobs(py::handle describer, const py::error_already_set& error) {
  return !error.matches(PyExc_Exception) ||
         (error.trace() && describer.attr("came_from_signal_handler")(error.trace()).cast<bool>());
}

void Describer::warn(const char* error) {
  if (!std::exchange(warned_, true)) {
    std::fprintf(stderr, "commtrace: warning: some causes will be missing, and the job goes on: %.*s\n",
                 static_cast<int>(std::strcspn(error, "\n")), error);
  }
}

}  // namespace commtrace
