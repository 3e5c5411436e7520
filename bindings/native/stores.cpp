#include <pybind11/stl.h>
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
  Strings values;
  {
    const WithoutGil released;
    values = store.multi_get(keys, std::optional<Seconds>(timeout));
  }
  return {values.begin(), values.end()};
}

py::bytes compare_set(Store& store, const std::string& key, const std::string& expected,
                      const std::string& desired) {
  std::string value;
  {
    const WithoutGil released;
    value = store.compare_set(key, expected, desired);
  }
  return value;
}

}  // namespace

void bind_stores(py::module_& module) {
  py::class_<Store, std::shared_ptr<Store>>(module, "Store")
      .def_property_readonly("timeout", [](const Store& store) { return store.timeout().count(); })
      .def("multi_set", &Store::multi_set, Unlocked())
      .def("multi_get", multi_get)
      .def(
          "wait",
          [](Store& store, const Strings& keys, Timeout timeout) {
            store.wait(keys, std::optional<Seconds>(timeout));
          },
          Unlocked())
      .def("add", &Store::add, Unlocked())
      .def("compare_set", compare_set)
      .def("check", &Store::check, Unlocked())
      .def("delete", &Store::delete_key, Unlocked())
      .def("num_keys", &Store::num_keys, Unlocked());

  py::class_<TCPStore, Store, std::shared_ptr<TCPStore>>(module, "TCPStore")
      .def_property_readonly("host", &TCPStore::host)
      .def_property_readonly("port", &TCPStore::port)
      .def("post", &TCPStore::post, Unlocked())
      .def("post_on_disconnect", &TCPStore::post_on_disconnect, Unlocked())
      .def("report_exit", &TCPStore::report_exit, Unlocked())
      .def(
          "close", [](TCPStore& store, double linger) { store.close(Seconds{linger}); },
          Unlocked());

  module.def("tcp_store", [](const std::string& host, int port, bool is_server, double timeout,
                             const std::optional<std::string>& token) {
    return open_store<TCPStore>(host, port, TCPStoreOptions{is_server, Seconds{timeout}, token});
  });
  module.def("file_store", [](const std::string& path, double timeout) -> std::shared_ptr<Store> {
    return open_store<FileStore>(path, Seconds{timeout});
  });
  module.def("prefix_store", [](const std::string& prefix, const std::shared_ptr<Store>& store) {
    return std::shared_ptr<Store>(open_store<PrefixStore>(prefix, store));
  });
}

}  // namespace rankwise::python
