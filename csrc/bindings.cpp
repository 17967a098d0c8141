// The private module commtrace._native. It converts arguments, and holds no logic.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "causes/hooks.h"
#include "causes/redistribute_wrapper.h"
#include "collectives/custom.h"
#include "collectives/device_completion.h"
#include "collectives/interception.h"
#include "collectives/profiler_tag.h"
#include "session.h"

namespace commtrace {
namespace {

using namespace pybind11::literals;

template <class Class>
using Shared = py::class_<Class, std::shared_ptr<Class>>;

void bindCauses(py::module_& module) {
  py::class_<Probe>(module, "Probe").def(py::init<int16_t, uint16_t>());
  py::class_<StackInfo>(module, "StackInfo")
      .def(py::init<>())
      .def_readwrite("cause", &StackInfo::cause)
      .def_readwrite("detail", &StackInfo::detail)
      .def_readwrite("in_checkpoint", &StackInfo::inCheckpoint)
      .def_readwrite("recomputing", &StackInfo::recomputing)
      .def_readwrite("in_optimizer", &StackInfo::inOptimizer)
      .def_readwrite("blocking_p2p", &StackInfo::blockingP2P)
      .def_readwrite("made_node", &StackInfo::madeNode)
      .def_readwrite("optimizer_result", &StackInfo::optimizerResult)
      .def_readwrite("tensor", &StackInfo::tensor)
      .def_readwrite("operator_schema", &StackInfo::operatorSchema)
      .def_readwrite("argument_index", &StackInfo::argumentIndex)
      .def_readwrite("arguments", &StackInfo::arguments)
      .def_readwrite("mesh", &StackInfo::mesh)
      .def_readwrite("refiner", &StackInfo::refiner);
  Shared<Mesh>(module, "Mesh").def(py::init<std::unordered_map<Id, Id>>());
  Shared<Layout>(module, "Layout").def(py::init<Id, std::shared_ptr<Mesh>, std::string, std::string>());
  Shared<Refinement>(module, "Refinement")
      .def(py::init([](Id cause, Id detail, Id phase, Id stack, Id path, uintptr_t moduleObject,
                       std::shared_ptr<Mesh> mesh, std::shared_ptr<Layout> layout,
                       std::optional<std::vector<int64_t>> shape, int64_t key, bool begins) {
             return Refinement{cause,
                               detail,
                               phase,
                               stack,
                               path,
                               reinterpret_cast<const void*>(moduleObject),
                               std::move(mesh),
                               std::move(layout),
                               std::move(shape),
                               key,
                               begins};
           }),
           py::kw_only(), "cause"_a = 0, "detail"_a = 0, "phase"_a = 0, "stack"_a = 0, "module"_a = 0,
           "module_object"_a = 0, "mesh"_a = py::none(), "layout"_a = py::none(), "shape"_a = py::none(),
           "key"_a = 0, "begins"_a = true);

  py::enum_<Role>(module, "Role")
      .value("USER", Role::User)
      .value("TORCH", Role::Torch)
      .value("STANDARD", Role::Standard)
      .value("BOUNDARY", Role::Boundary);
  py::enum_<Hook>(module, "Hook")
      .value("MODULE_CALL", Hook::ModuleCall)
      .value("OPTIMIZER_STEP", Hook::OptimizerStep)
      .value("RECOMPUTE", Hook::Recompute)
      .value("NODE_FORWARD", Hook::NodeForward)
      .value("MESH_INIT", Hook::MeshInit);
  module.def("hook", hookFunction);
  module.def("unhook", unhookFunction);
  module.def("wrap_redistribute", wrapRedistribute);
}

void nameModule(Session& session, py::handle module, Id path, uint64_t root, uintptr_t dataParallel,
                const py::iterable& parameters) {
  std::vector<const void*> addresses;
  for (const py::handle parameter : parameters) {
    if (THPVariable_Check(parameter.ptr())) {
      addresses.push_back(THPVariable_Unpack(parameter.ptr()).unsafeGetTensorImpl());
    }
  }
  PyObject* weak = py::weakref(module).release().ptr();
  session.modules.name(Lock(), module.ptr(), weak, {path, root, reinterpret_cast<const void*>(dataParallel)},
                       addresses);
}

void bindSession(py::module_& module) {
  using format::Definition;
  const auto row = [](Definition kind) {
    return [kind](Session& session, const std::vector<int64_t>& words) {
      return session.definitions.intern(Lock(), kind, bytesOf(words));
    };
  };
  Shared<Recording>(module, "Recording").def("set_rank", [](Recording& recording, int rank, int worldSize) {
    const Lock lock;
    recording.journal.updateHeader([&](format::Header& header) {
      header.rank = rank;
      header.worldSize = worldSize;
    });
  });
  Shared<Session>(module, "Session")
      .def(py::init<py::object>())
      .def("open",
           [](Session& session, int descriptor, std::string path, std::string process, uint64_t maxSize,
              int64_t heartbeatPeriod, int64_t stallAfter, bool mappable, bool observed) {
             interceptCollectives();
             return session.open(
                 descriptor,
                 {std::move(path), std::move(process), maxSize, heartbeatPeriod, stallAfter, mappable},
                 observed);
           })
      .def("close",
           [](Session& session, const std::shared_ptr<Recording>& recording,
              const std::optional<std::string>& error) {
             session.close(recording, error ? format::State::Raised : format::State::Closed,
                           error.value_or(""));
           })
      .def("step", &Session::explicitStep)
      .def("string",
           [](Session& session, const std::string& text) { return session.definitions.string(Lock(), text); })
      .def("stack", row(Definition::Stack))
      .def("layout", row(Definition::Layout))
      .def("name_module", nameModule)
      .def("name_group",
           [](Session& session, uintptr_t address, Id dimension) {
             session.groups.setDimension(Lock(), *reinterpret_cast<c10d::ProcessGroup*>(address), dimension);
           })
      .def("expect_meshes", [](Session& session) { session.groups.meshesPending = true; });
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
  commtrace::bindCustom(module);
  commtrace::offerTracerToExtensions();
}
