#pragma once

// The part of XLA's foreign function interface, version 0.3, that a handler on the CPU uses. XLA
// keeps these layouts stable, and adds fields only at their ends. Stating them here lets the module
// be built without JAX.

#include <cstddef>
#include <cstdint>

namespace rankwise::python::xla {

inline constexpr int kMajorVersion = 0;
/// Nothing that came after this version is used.
inline constexpr int kMinorVersion = 1;

inline constexpr int kMetadataExtension = 1;
inline constexpr int kAborted = 10;

struct Extension {
  std::size_t struct_size;
  int type;
  Extension* next;
};

/// Every other struct begins with these.
struct Header {
  std::size_t struct_size;
  Extension* extensions;
};

struct Version {
  Header header;
  int major;
  int minor;
};

struct Metadata {
  std::size_t struct_size;
  Version version;
  std::uint32_t traits;
};

/// With this extension, XLA calls a handler only to ask for its Metadata.
struct MetadataRequest {
  Extension base;
  Metadata* metadata;
};

struct Error;

struct ErrorRequest {
  Header header;
  const char* message;
  int code;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(ErrorRequest*);
};

struct Buffer {
  Header header;
  int element_type;
  void* data;
  std::int64_t ndim;
  std::int64_t* shape;
};

struct Buffers {
  Header header;
  std::int64_t count;
  int* kinds;
  Buffer** items;
};

struct Text {
  const char* data;
  std::size_t size;
};

struct Array {
  int element_type;
  std::size_t count;
  void* data;
};

/// They are sorted by name.
struct Attributes {
  Header header;
  std::int64_t count;
  int* kinds;
  Text** names;
  void** values;
};

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace rankwise::python::xla
