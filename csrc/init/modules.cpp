#include "init/modules.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <filesystem>

#include "base/process.h"
#include "rankwise/error.h"

namespace rankwise::init {
namespace {

namespace transport = backends::transport;

/// Found as the library is loaded, since its path may be relative to that moment's directory.
const std::filesystem::path kDirectory = [] {
  Dl_info library{};
  dladdr(&kDirectory, &library);
  std::error_code ignored;
  return std::filesystem::weakly_canonical(library.dli_fname, ignored).parent_path();
}();

/// LibTorch has a Gloo of its own, with the same names and other layouts.
bool foreign_gloo_is_visible() {
  return dlsym(RTLD_DEFAULT, "_ZN4gloo9transport3tcp12CreateDeviceERKNS1_4attrE") != nullptr;
}

transport::MakeTransport* load_gloo() {
  const std::filesystem::path path = kDirectory / "librankwise-gloo.so";
  if (!std::filesystem::exists(path)) {
    throw Error(fmt::format(
        "this group needs the gloo backend, and this rankwise was built without it: there is no "
        "{}. Install libgloo-dev, and build with RANKWISE_GLOO=ON, which is the default.",
        path.string()));
  }
  // Binding everything now keeps out a Gloo that is loaded later. RTLD_DEEPBIND keeps out one that
  // is there already, but it defeats sanitizers and preloaded allocators, so it is a last resort.
  void* module = dlopen(path.c_str(), RTLD_NOW | (foreign_gloo_is_visible() ? RTLD_DEEPBIND : 0));
  void* make = module != nullptr ? dlsym(module, "rankwise_make_transport") : nullptr;
  if (make == nullptr) {
    throw Error(fmt::format("cannot load the gloo backend, which needs libgloo0: {}", dlerror()));
  }
  return reinterpret_cast<transport::MakeTransport*>(make);
}

}  // namespace

std::shared_ptr<transport::Transport> start_gloo(const std::string& address) {
  static transport::MakeTransport* const make = load_gloo();
  std::shared_ptr<transport::Transport> made;
  std::string problem;
  start_thread("rankwise-gloo", [&] {
    try {
      make(address.c_str(), made);
    } catch (const std::exception& error) {
      problem = error.what();
    }
  }).join();
  if (!made) throw Error(fmt::format("cannot start Gloo on {}: {}", address, problem));
  return made;
}

}  // namespace rankwise::init
