#include "diagnostics/discovery.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

namespace rankwise::diagnostics {

Fd make_discovery_fd(const net::Endpoint& store, std::string_view token) {
  Fd file(memfd_create("rankwise-store", MFD_CLOEXEC));
  const std::string text = fmt::format("{}\n{}\n{}", store.host, store.port, token);
  // A job can do without this descriptor, and a shortage is reported where one is really needed.
  if (!file || write(file.get(), text.data(), text.size()) != std::ssize(text)) return {};
  return file;
}

}  // namespace rankwise::diagnostics
