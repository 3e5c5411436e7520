// Reads Python's stacks on a library thread, while another thread may hold the GIL for ever.
//
// The module faulthandler can write them out without the GIL. It reads frames that may be changing,
// so it can crash. It therefore runs in a short-lived copy of this process. One that shared this
// one's memory would be cheaper, but a crash there would leave faulthandler locked for good.

#include "stacks.h"

#include <rankwise/detail/hooks.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <functional>
#include <sstream>

#include "bind.h"

namespace rankwise::python {
namespace {

struct StackFrame {
  std::string file;
  std::string line;
  std::string function;

  std::string text() const { return file + ':' + line + " in " + function; }
};

/// It is set once, before any group exists, and never destroyed.
struct StackSettings {
  int signal = 0;
  void (*dump)(int) = nullptr;  ///< faulthandler's handler for that signal.
  std::string own_folder;
  std::vector<std::string> library_folders;
} * stack_settings;

enum class Author : std::uint8_t { Rankwise, Library, User };

Author author_of(std::string_view file) {
  const auto holds_file = [&](const std::string& folder) { return file.starts_with(folder); };
  if (holds_file(stack_settings->own_folder)) return Author::Rankwise;
  const bool is_library = file.starts_with("<frozen ") ||
                          file.find("-packages/") != std::string_view::npos ||
                          std::ranges::any_of(stack_settings->library_folders, holds_file);
  return is_library ? Author::Library : Author::User;
}

int dump_in_child(void* file) {
  sigset_t fatal;
  sigemptyset(&fatal);
  for (const int number : {SIGSEGV, SIGBUS, SIGALRM}) {
    std::signal(number, _exit);
    sigaddset(&fatal, number);
  }
  sigprocmask(SIG_UNBLOCK, &fatal, nullptr);
  alarm(1);
  dup2(*static_cast<int*>(file), STDERR_FILENO);
  stack_settings->dump(stack_settings->signal);
  return 0;
}

/// Returns what faulthandler writes for all threads.
std::string dump_stacks() {
  int file = memfd_create("rankwise-stacks", MFD_CLOEXEC);
  if (file < 0) return "";
  std::vector<char> memory(std::size_t{128} << 10);
  // Without a signal at its end, the child is invisible to the program's own calls of wait().
  const pid_t child = clone(dump_in_child, memory.data() + memory.size(), 0, &file);
  if (child > 0) waitpid(child, nullptr, __WALL);
  std::string text(std::max<off_t>(lseek(file, 0, SEEK_END), 0), '\0');
  text.resize(std::max<ssize_t>(pread(file, text.data(), text.size(), 0), 0));
  close(file);
  return text;
}

void append_utf8(std::string& text, unsigned code) {
  const int further = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  constexpr std::array<unsigned, 4> kLeads{0, 0xc0, 0xe0, 0xf0};
  text += static_cast<char>(kLeads[further] | code >> 6 * further);
  for (int left = further - 1; left >= 0; --left)
    text += static_cast<char>(0x80 | (code >> 6 * left & 0x3f));
}

/// faulthandler writes what is not ASCII as \xe9, \u20ac or \U0001f600.
std::string unescape(std::string_view escaped) {
  std::string text;
  for (std::size_t at = 0; at < escaped.size(); ++at) {
    const std::string_view rest = escaped.substr(at);
    const std::size_t digits = rest.starts_with("\\x")   ? 2
                               : rest.starts_with("\\u") ? 4
                               : rest.starts_with("\\U") ? 8
                                                         : 0;
    unsigned code = 0;
    if (digits > 0 && rest.size() >= digits + 2)
      std::from_chars(&rest[2], &rest[2] + digits, code, 16);
    const bool is_character = code > 0 && code < 0x110000 && (code < 0xd800 || code > 0xdfff);
    is_character ? append_utf8(text, code) : text.push_back(escaped[at]);
    if (is_character) at += digits + 1;
  }
  return text;
}

/// Returns the thread's frames, innermost first, or the main thread's if it has none.
std::vector<StackFrame> frames_of(pthread_t thread) {
  constexpr std::string_view kFile = "  File \"";
  constexpr std::string_view kLine = "\", line ";
  constexpr std::string_view kFunction = " in ";
  std::vector<StackFrame> frames;
  bool is_wanted = false;
  std::istringstream dump(dump_stacks());
  for (std::string row; std::getline(dump, row);) {
    if (const std::size_t id = row.find("hread 0x"); id != std::string::npos && row[0] != ' ') {
      if (is_wanted && !frames.empty()) break;
      frames.clear();  // The main thread comes last.
      is_wanted = std::strtoull(row.c_str() + row.find("0x", id), nullptr, 16) == thread;
    }
    const std::size_t line = row.rfind(kLine);
    const std::size_t function = row.find(kFunction, line);
    if (!row.starts_with(kFile) || function == std::string::npos) continue;
    frames.push_back({unescape(row.substr(kFile.size(), line - kFile.size())),
                      row.substr(line + kLine.size(), function - line - kLine.size()),
                      unescape(row.substr(function + kFunction.size()))});
  }
  return frames;
}

std::vector<std::string> read_stack(pthread_t thread) {
  const std::vector<StackFrame> frames = frames_of(thread);
  std::vector<std::string> lines;
  std::transform(frames.rbegin(), frames.rend(), std::back_inserter(lines),
                 std::mem_fn(&StackFrame::text));
  return lines;
}

/// A program that is itself an installed package has only frames of libraries.
std::string read_user_line(pthread_t thread) {
  const std::vector<StackFrame> frames = frames_of(thread);
  for (const Author wanted : {Author::User, Author::Library}) {
    for (const StackFrame& frame : frames) {
      if (author_of(frame.file) == wanted) return frame.text();
    }
  }
  return "";
}

/// Takes faulthandler's handler for a signal, and then gives that signal its former handling back.
void enable_stacks(std::string own_folder, std::vector<std::string> library_folders) {
  const int number = SIGRTMAX - 3;
  struct sigaction before {};
  struct sigaction registered {};
  sigaction(number, nullptr, &before);
  py::module_::import("faulthandler").attr("register")(number, STDERR_FILENO, true);
  sigaction(number, &before, &registered);
  if (registered.sa_handler == before.sa_handler) return;  // The program has registered it too.
  stack_settings = new StackSettings{number, registered.sa_handler, std::move(own_folder),
                                     std::move(library_folders)};
  static constexpr detail::StackReader kReader{read_stack, read_user_line};
  detail::set_stack_reader(&kReader);
}

}  // namespace

std::string current_user_line() {
  if (stack_settings == nullptr) return "";
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* const current = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* const code = PyFrame_GetCode(current);
    const auto held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(code));
    const char* const file = PyUnicode_AsUTF8(code->co_filename);
    const char* const function = PyUnicode_AsUTF8(code->co_name);
    if (file == nullptr || function == nullptr) {
      PyErr_Clear();
    } else if (author_of(file) == Author::User) {
      return StackFrame{file, std::to_string(PyFrame_GetLineNumber(current)), function}.text();
    }
    frame =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(current)));
  }
  return "";
}

void bind_stacks(py::module_& module) { module.def("enable_stacks", enable_stacks); }

}  // namespace rankwise::python
