// What ThreadSanitizer cannot see in libraries that were built without it.

#if defined(__SANITIZE_THREAD__)

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdarg>

// libstdc++ counts the owners of an exception, so that the last one frees it after the others' use.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:std::__exception_ptr::exception_ptr::_M_release";
}

// libuv closes descriptors by syscall(). The next use of that number, by another thread, would be
// taken for a race.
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
