// Streams and buffers cross as integers, so that we need no torch header.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>

#include "stream_manager.h"

namespace py = pybind11;
using namespace smartmoe;

namespace {

using Address = std::uintptr_t;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

Stream stream_at(Address address) { return reinterpret_cast<Stream>(address); }
char* memory_at(Address address) { return reinterpret_cast<char*>(address); }

void check_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void bind_manager(py::module_& module) {
  py::class_<StreamManager>(module, "StreamManager")
      .def(py::init([](int device, double timeout) {
        return std::make_unique<StreamManager>(device, Seconds(timeout), check_signals);
      }))
      .def(
          "open",
          [](StreamManager& manager, int lane, int rank, int size, const std::string& bytes) {
            UniqueId id;
            if (bytes.size() != sizeof id) throw std::invalid_argument("not an NCCL id");
            std::memcpy(&id, bytes.data(), sizeof id);
            manager.open(lane, {rank, size}, id);
          },
          WithoutGil())
      .def(
          "start",
          [](StreamManager& manager, int lane, Address outgoing, std::vector<size_t> sends, Address incoming,
             std::vector<size_t> receives, size_t row_bytes, Address caller) {
            const Exchange exchange{memory_at(outgoing), std::move(sends), memory_at(incoming), std::move(receives),
                                    row_bytes};
            return manager.start(lane, exchange, stream_at(caller));
          },
          WithoutGil())
      .def(
          "wait",
          [](StreamManager& manager, const Event& done, Address caller) { manager.wait(done, stream_at(caller)); },
          WithoutGil())
      .def(
          "read",
          [](StreamManager& manager, int lane, const Event& done, Address source, Address destination, size_t bytes) {
            manager.read(lane, done, memory_at(source), memory_at(destination), bytes);
          },
          WithoutGil())
      .def("suspend_timeout", &StreamManager::suspend_timeout)
      .def("watch", &StreamManager::watch, WithoutGil())
      .def("abort", &StreamManager::abort, WithoutGil())
      .def("close", &StreamManager::close, WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_streams, module) {
  py::register_exception<Fault>(module, "Fault", PyExc_RuntimeError);
  module.def("load", load_api);
  module.def("unique_id", [] {
    UniqueId id;
    NCCL_CALL(ncclGetUniqueId, &id);
    return py::bytes(id.bytes, sizeof id);
  });
  module.def("fork", [](int device, Address caller) {
    return reinterpret_cast<Address>(Device::of(device).fork(stream_at(caller)));
  });
  module.def("order", [](int device, Address earlier, Address later) {
    Device::of(device).order(stream_at(earlier), stream_at(later));
  });
  py::class_<Event>(module, "Event").def("precede", [](const Event& event, Address stream) {
    event.precede(stream_at(stream));
  });
  bind_manager(module);
}
