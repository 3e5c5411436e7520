#include "init/modules.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "base/environment.h"
#include "base/failure.h"
#include "base/limits.h"
#include "base/process.h"
#include "rankwise/error.h"

namespace rankwise::init {
namespace {

/// It is found as the library is loaded, since the path may be relative to that moment's directory.
const std::filesystem::path kDirectory = [] {
  Dl_info library{};
  dladdr(&kDirectory, &library);
  std::error_code ignored;
  return std::filesystem::weakly_canonical(library.dli_fname, ignored).parent_path();
}();

struct Module {
  const char* name;
  const char* option;
  const char* package;  ///< The Debian package, without "0" or "-dev".
};

transports::MakeTransport* load(const Module& module, int flags) {
  const std::filesystem::path path = kDirectory / fmt::format("librankwise-{}.so", module.name);
  if (!std::filesystem::exists(path)) {
    throw Error(fmt::format(
        "this group needs the {} backend, and this rankwise was built without it: there is no {}. "
        "Use the backend tcp, or install {}-dev and build with {}=ON.",
        module.name, path.string(), module.package, module.option));
  }
  void* loaded = dlopen(path.c_str(), RTLD_NOW | flags);
  void* make = loaded != nullptr ? dlsym(loaded, "rankwise_make_transport") : nullptr;
  if (make == nullptr) {
    throw Error(fmt::format("cannot load the {} backend, which needs {}0: {}", module.name,
                            module.package, dlerror()));
  }
  return reinterpret_cast<transports::MakeTransport*>(make);
}

transports::MakeTransport* load_gloo() {
  // LibTorch has a Gloo of its own, with the same names and other layouts. Binding everything now
  // keeps out one that is loaded later. RTLD_DEEPBIND keeps out one that is there already, but it
  // defeats sanitizers and preloaded allocators, so it is a last resort.
  static transports::MakeTransport* const make =
      load({"gloo", "RANKWISE_GLOO", "libgloo"},
           dlsym(RTLD_DEFAULT, "_ZN4gloo9transport3tcp12CreateDeviceERKNS1_4attrE") != nullptr
               ? RTLD_DEEPBIND
               : 0);
  return make;
}

/// As it is loaded, UCX takes over five signals and patches mmap, unless variables say otherwise.
transports::MakeTransport* load_ucx() {
  static transports::MakeTransport* const make = [] {
    std::vector<std::string> settings{"UCX_DEBUG_SIGNO=0"};
    // RDMA needs the memory events for its cache of registrations. Without that cache, UCX 1.16 to
    // 1.21 crash when a send is aborted.
    std::error_code none;
    if (std::filesystem::is_empty("/sys/class/infiniband", none) || none)
      settings.emplace_back("UCX_MEM_EVENTS=no");
    if (!env::setting("UCX_ERROR_SIGNALS")) settings.emplace_back("UCX_HANDLE_ERRORS=none");
    const env::Defaults defaults(settings);
    return load({"ucx", "RANKWISE_UCX", "libucx"}, 0);
  }();
  return make;
}

}  // namespace

std::shared_ptr<transports::Transport> start_transport(const std::string& name,
                                                       const std::string& address) {
  // UCX can abort when it runs short of descriptors or memory.
  const bool is_ucx = name == "ucx";
  const std::string action = fmt::format("start the {} backend", name);
  require_descriptors(is_ucx ? 32 : 4, action);
  const std::size_t bytes = std::size_t{is_ucx ? 192U : 32U} << 20;
  require_memory(bytes, action);
  // Its pools of receive buffers are made when a message first needs them.
  if (is_ucx) raise_memory_headroom(bytes / 2);
  transports::MakeTransport* const make = is_ucx ? load_ucx() : load_gloo();
  std::shared_ptr<transports::Transport> made;
  std::string problem;
  start_thread(is_ucx ? "rankwise-ucx" : "rankwise-gloo", [&] {
    try {
      require_memory(bytes, "make its buffers");  // This thread's heap may have taken the room.
      make({address.c_str(), start_thread}, made);
    } catch (const std::exception&) {
      problem = Failure::current().message;
    }
  }).join();
  if (!made) {
    if (problem.find(std::strerror(ENOMEM)) != std::string::npos) problem = explain_errno(ENOMEM);
    throw Error(fmt::format("cannot {} on {}: {}", action, address, problem));
  }
  return made;
}

}  // namespace rankwise::init
