#include "causes/bindings.h"

#include <pybind11/stl.h>

#include "causes/cause.h"
#include "causes/cause_tables.h"
#include "causes/hooks.h"
#include "causes/redistribute_wrapper.h"
#include "session/session.h"

namespace commtrace {
namespace {

// Not through pybind11, whose objects cannot be unwound without the GIL, as a daemon thread's are at exit.
PyObject* callUninterrupted(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count == 0) {
    return PyErr_Format(PyExc_TypeError, "call_uninterrupted() needs a function");
  }
  const SignalsHeld held;
  return PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, nullptr);
}

}  // namespace

void bindCauses(py::module_& module) {
  using namespace pybind11::literals;
  py::class_<LocalSlot>(module, "LocalSlot").def(py::init<int16_t, uint16_t>());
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
      .def_readwrite("refined", &StackInfo::refined)
      .def_readwrite("refiner", &StackInfo::refiner);
  Shared<Mesh>(module, "Mesh").def(py::init<std::unordered_map<Id, Id>>());
  Shared<Layout>(module, "Layout").def(py::init<Id, std::shared_ptr<Mesh>, std::string, std::string>());
  Shared<Refinement>(module, "Refinement")
      .def(
          py::init([](Id cause, Id detail, int bucket, int stage, int microbatch, Id phase, Id stack, Id path,
                      uintptr_t moduleObject, std::shared_ptr<Mesh> mesh, std::shared_ptr<Layout> layout,
                      std::optional<std::vector<int64_t>> shape, int64_t key, bool begins) {
            return Refinement{cause,
                              detail,
                              {bucket, stage, microbatch},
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
          py::kw_only(), "cause"_a = 0, "detail"_a = 0, "bucket"_a = -1, "stage"_a = -1, "microbatch"_a = -1,
          "phase"_a = 0, "stack"_a = 0, "module"_a = 0, "module_object"_a = 0, "mesh"_a = py::none(),
          "layout"_a = py::none(), "shape"_a = py::none(), "key"_a = 0, "begins"_a = true);

  py::enum_<CodeOwner>(module, "CodeOwner")
      .value("USER", CodeOwner::User)
      .value("TORCH", CodeOwner::Torch)
      .value("STANDARD", CodeOwner::Standard)
      .value("BOUNDARY", CodeOwner::Boundary);
  py::enum_<Hook>(module, "Hook")
      .value("MODULE_CALL", Hook::ModuleCall)
      .value("OPTIMIZER_STEP", Hook::OptimizerStep)
      .value("PRIMING", Hook::Priming)
      .value("RECOMPUTE", Hook::Recompute)
      .value("NODE_FORWARD", Hook::NodeForward)
      .value("MESH_INIT", Hook::MeshInit)
      .value("SPMD_TRANSITION", Hook::SpmdTransition)
      .value("FETCH", Hook::Fetch)
      .value("GROUP_CREATION", Hook::GroupCreation)
      .value("REDUCTION", Hook::Reduction)
      .value("SELF_TEST", Hook::SelfTest);
  module.def("hook", hookFunction);
  module.def("unhook", unhookFunction);
  module.def("wrap_redistribute", wrapRedistribute);
  module.def("define_stack", defineStack);
  module.def("collection_callback", collectionCallback);
  module.def("set_span_sources",
             [](Session& session, std::vector<std::string> libraryRoots,
                std::vector<std::string> packageRoots, std::vector<std::string> stageMethods) {
               SpanSources& sources = session.part<CauseTables>().spanSources;
               sources.libraryRoots = std::move(libraryRoots);
               sources.packageRoots = std::move(packageRoots);
               sources.stageMethods = std::move(stageMethods);
             });
  module.def("withhold_other_phase", [](Session& session) {
    const Lock lock;
    session.part<CauseTables>().phases.other = 0;
  });
  static PyMethodDef uninterrupted{
      "call_uninterrupted", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(callUninterrupted)),
      METH_FASTCALL, nullptr};
  module.add_object(uninterrupted.ml_name,
                    py::reinterpret_steal<py::object>(PyCFunction_New(&uninterrupted, nullptr)));
}

}  // namespace commtrace
