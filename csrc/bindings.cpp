// The private module commtrace._native. It converts arguments, and holds no logic.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "causes/bindings.h"
#include "causes/cause_tables.h"
#include "collectives/symmetric.h"
#include "completion/device_completion.h"
#include "graphs/graphs.h"
#include "groups/groups.h"
#include "interception/custom.h"
#include "interception/interception.h"
#include "interception/profiler_tag.h"
#include "interception/python_calls.h"
#include "lifecycle.h"

namespace commtrace {
namespace {

void nameModule(Session& session, py::handle module, Id path, uint64_t root, uintptr_t dataParallel,
                const py::iterable& parameters) {
  std::vector<const void*> addresses;
  for (const py::handle parameter : parameters) {
    if (THPVariable_Check(parameter.ptr())) {
      addresses.push_back(THPVariable_Unpack(parameter.ptr()).unsafeGetTensorImpl());
    }
  }
  PyObject* weak = py::weakref(module).release().ptr();
  session.part<CauseTables>().modules.name(
      Lock(), module.ptr(), weak, {path, root, reinterpret_cast<const void*>(dataParallel)}, addresses);
}

void bindSession(py::module_& module) {
  using format::Definition;
  const auto row = [](Definition kind) {
    return [kind](Session& session, const std::vector<int64_t>& words) {
      return session.definitions.intern(Lock(), kind, bytesOf(words));
    };
  };
  Shared<Recording>(module, "Recording")
      .def(
          "flush", [](Recording& recording) { return recording.journal.flush(); },
          py::call_guard<py::gil_scoped_release>())
      .def("set_rank", [](Recording& recording, int rank, int worldSize) {
        const Lock lock;
        recording.journal.updateHeader([&](format::Header& header) {
          header.rank = rank;
          header.worldSize = worldSize;
        });
      });
  Shared<Session>(module, "Session")
      .def(py::init(&makeSession))
      .def("open",
           [](Session& session, int descriptor, std::string path, std::string process, uint64_t maxSize,
              int64_t heartbeatPeriod, int64_t stallAfter, bool mappable, bool observed) {
             return openTrace(
                 session, descriptor,
                 {std::move(path), std::move(process), maxSize, heartbeatPeriod, stallAfter, mappable},
                 observed);
           })
      .def("close",
           [](Session& session, const std::shared_ptr<Recording>& recording,
              const std::optional<std::string>& error) {
             closeTrace(session, recording, error ? format::State::Raised : format::State::Closed,
                        error.value_or(""));
           })
      .def("step",
           [](Session& session) {
             const Lock lock;
             endStep(lock, session, nullptr);
             session.part<CauseTables>().nodeOrigins.stepEnded(lock);
           })
      .def("event",
           [](Session& session, const std::string& subject, const std::string& fields) {
             const Lock lock;
             for (const auto& recording : session.recordings) {
               recording->addEvent(lock, nativeThreadId(), subject, fields);
             }
           })
      .def("string",
           [](Session& session, const std::string& text) { return session.definitions.string(Lock(), text); })
      .def("layout", row(Definition::Layout))
      .def("name_module", nameModule)
      .def("name_group",
           [](Session& session, uintptr_t address, Id dimension) {
             session.part<Groups>().setDimension(Lock(), session,
                                                 *reinterpret_cast<c10d::ProcessGroup*>(address), dimension);
           })
      .def("expect_meshes", [](Session& session) { session.part<Groups>().meshesPending = true; });
}

// Methods of ProcessGroup. They are native so that Dynamo finds no frame of ours to compile.
void bindBatches(py::module_& module) {
  module.def("wrap_start_coalescing", [](py::object original, py::handle type) {
    const auto start = [original](const py::args& arguments, const py::kwargs& keywords) {
      original(*arguments, **keywords);
      beginBatch();
    };
    return py::cpp_function(start, py::is_method(type));
  });
  module.def("wrap_end_coalescing", [](py::object original, py::handle type) {
    const auto end = [original](const py::args& arguments, const py::kwargs& keywords) {
      py::object returned;
      c10d::Work* plain = nullptr;
      const WorkPointer work = endBatch([&] {
        returned = original(*arguments, **keywords);
        return WorkPointer::reclaim_copy(plain = returned.cast<c10d::Work*>());
      });
      return work.get() == plain ? returned : py::cast(work);
    };
    return py::cpp_function(end, py::is_method(type));
  });
}

void bindPythonCalls(py::module_& module) {
  module.def("hook_backward", hookBackward);
  module.def("unhook_backward", unhookBackward);
  module.def("wrap_future_maker", wrapFutureMaker);
  module.def("wrap_future_wait", wrapFutureWait);
}

void bindUnseen(py::module_& module) {
  const auto note = [](const std::string& text) {
    if (const auto session = Session::currentUnderGil(); session && !inSymmetricOperator()) {
      session->note(text);
    }
  };
  module.def("intercept_collectives", interceptCollectives);
  module.def("note", note);
  module.def("wrap_with_note", [note](py::object original, py::handle type, std::string text) {
    const auto noting = [=](const py::args& arguments, const py::kwargs& keywords) {
      note(text);
      return original(*arguments, **keywords);
    };
    return py::cpp_function(noting, py::is_method(type));
  });
}

void bindCustom(py::module_& module) {
  using Info = ParamCommsDebugInfo;
  Shared<Info>(module, "ParamCommsDebugInfo")
      .def(py::init([](int64_t seq, const std::string& group, const std::string& description, int size,
                       const std::vector<int64_t>& ranks, int rank, std::string name, int64_t inNumel,
                       int64_t outNumel, at::ScalarType dtype, const std::vector<int64_t>& inSplits,
                       const std::vector<int64_t>& outSplits) {
        return std::make_shared<Info>(seq, labelOf(group, description, size, ranks), rank, std::move(name),
                                      inNumel, outNumel, dtype, inSplits, outSplits);
      }))
      .def_property_readonly("seq", &Info::getSeq)
      .def_property_readonly("group", &Info::getGroupName)
      .def_property_readonly("rank", [](const Info& info) { return info.getRank(); })
      .def_property_readonly("name", &Info::getCollectiveName)
      .def_property_readonly("in_numel", &Info::getInMessageSize)
      .def_property_readonly("out_numel", &Info::getOutMessageSize)
      .def_property_readonly("dtype", [](const Info& info) { return info.getDType(); })
      .def_property_readonly("in_splits", [](const Info& info) { return info.getInputSplitSizes(); })
      .def_property_readonly("out_splits", [](const Info& info) { return info.getOutputSplitSizes(); })
      .def("getRank", [](const Info& info) { return info.getRank(); })
      .def("getCollectiveName", &Info::getCollectiveName)
      .def("getColumnName", &Info::getColumnName)
      .def("getInMessageSize", &Info::getInMessageSize)
      .def("getOutMessageSize", &Info::getOutMessageSize)
      .def("getDType", [](const Info& info) { return info.getDType(); })
      .def("getInputSplitSizes", [](const Info& info) { return info.getInputSplitSizes(); })
      .def("getOutputSplitSizes", [](const Info& info) { return info.getOutputSplitSizes(); });

  using Tensors = std::optional<std::vector<at::Tensor>>;
  using OpenScope = std::optional<detail::TagScope>;
  struct Holder {
    OpenScope scope;
  };
  py::class_<Holder>(module, "TagScope")
      .def(py::init([](const std::shared_ptr<Info>& info, const Tensors& inputs, const Tensors& outputs) {
        auto holder = std::make_unique<Holder>();
        holder->scope.emplace(info, c10::IValue(inputs), c10::IValue(outputs));
        return holder;
      }))
      .def("close", [](Holder& holder, bool failed) {
        if (holder.scope && failed) {
          holder.scope->fail();
        }
        holder.scope.reset();
      });
}

}  // namespace
}  // namespace commtrace

PYBIND11_MODULE(_native, module) {
  commtrace::bindCauses(module);
  commtrace::bindSession(module);
  commtrace::bindBatches(module);
  commtrace::bindPythonCalls(module);
  commtrace::bindUnseen(module);
  commtrace::bindCustom(module);
  commtrace::offerTracerToExtensions();
}
