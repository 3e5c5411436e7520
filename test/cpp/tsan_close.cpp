// libuv closes descriptors by syscall(), which ThreadSanitizer does not watch. It would then take
// the next use of that number, by another thread, for a race.

#if defined(__SANITIZE_THREAD__)

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdarg>

extern "C" [[gnu::visibility("default")]] long syscall(long number, ...) noexcept {
  std::array<long, 6> words{};
  va_list arguments;
  va_start(arguments, number);
  for (long& word : words) word = va_arg(arguments, long);
  va_end(arguments);
  if (number == SYS_close) return close(static_cast<int>(words[0]));
  const auto real = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  return real(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

#endif
