#include <rankwise/store.h>

#include "bind.h"

namespace rankwise::python {
namespace {

using Strings = Store::Strings;

template <class Kind, class... Args>
std::shared_ptr<Kind> open_store(const Args&... args) {
  const WithoutGil released;
  return {new Kind(args...), DeleteWithoutGil()};
}

std::vector<py::bytes> multi_get(Store& store, const Strings& keys, Timeout timeout) {
  const Strings values = without_gil([&] { return store.multi_get(keys, timeout); });
  return {values.begin(), values.end()};
}

py::bytes compare_set(Store& store, const std::string& key, const std::string& expected,
                      const std::string& desired) {
  return without_gil([&] { return store.compare_set(key, expected, desired); });
}

/// Forwards to a subclass in Python. Only the thread that is forming a group calls it.
class PythonRendezvousStore final : public RendezvousStore {
 public:
  std::string get(const std::string& key, Timeout timeout) override {
    const py::gil_scoped_acquire held;
    return method("get")(key, timeout).cast<std::string>();
  }

  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) override {
    const py::gil_scoped_acquire held;
    return method("compare_set")(key, py::bytes(expected), py::bytes(desired)).cast<std::string>();
  }

  bool delete_key(const std::string& key) override {
    const py::gil_scoped_acquire held;
    return method("delete_key")(key).cast<bool>();
  }

  std::string local_address() const override {
    const py::gil_scoped_acquire held;
    return method("local_address")().cast<std::string>();
  }

 private:
  py::function method(const char* name) const {
    return py::get_override(static_cast<const RendezvousStore*>(this), name);
  }
};

}  // namespace

void bind_stores(py::module_& module) {
  py::class_<RendezvousStore, PythonRendezvousStore, std::shared_ptr<RendezvousStore>>(
      module, "RendezvousStore")
      .def(py::init());

  py::class_<Store, RendezvousStore, std::shared_ptr<Store>>(module, "Store")
      .def_property_readonly("timeout", &Store::timeout)
      .def("multi_set", &Store::multi_set, Unlocked())
      .def("multi_get", multi_get)
      .def("wait", &Store::wait, Unlocked())
      .def("add", &Store::add, Unlocked())
      .def("compare_set", compare_set)
      .def("check", &Store::check, Unlocked())
      .def("delete", &Store::delete_key, Unlocked())
      .def("num_keys", &Store::num_keys, Unlocked());

  py::class_<TCPStore, Store, std::shared_ptr<TCPStore>>(module, "TCPStore")
      .def_property_readonly("host", &TCPStore::host)
      .def_property_readonly("port", &TCPStore::port)
      .def("refusals", &TCPStore::refusals, Unlocked())
      .def("post", &TCPStore::post, Unlocked())
      .def("post_on_disconnect", &TCPStore::post_on_disconnect, Unlocked())
      .def("report_exit", &TCPStore::report_exit, Unlocked())
      .def("close", &TCPStore::close, Unlocked());

  module.def("tcp_store", [](const std::string& host, int port, bool is_server, Seconds timeout,
                             const std::optional<std::string>& token) {
    return open_store<TCPStore>(host, port, TCPStoreOptions{is_server, timeout, token});
  });
  module.def("file_store", [](const std::string& path, Seconds timeout) -> std::shared_ptr<Store> {
    return open_store<FileStore>(path, timeout);
  });
  module.def("prefix_store", [](const std::string& prefix, const std::shared_ptr<Store>& store) {
    return std::shared_ptr<Store>(open_store<PrefixStore>(prefix, store));
  });
}

}  // namespace rankwise::python
