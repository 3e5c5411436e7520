cmake_minimum_required(VERSION 3.22)
project(rankwise VERSION 0.1.0 LANGUAGES CXX)

option(RANKWISE_PYTHON "Build the Python package" OFF)
option(RANKWISE_BENCHMARKS "Build the benchmark binary" ${PROJECT_IS_TOP_LEVEL})
option(RANKWISE_EXAMPLES "Build the C++ examples" OFF)
option(RANKWISE_TESTS "Build the C++ tests" OFF)
option(RANKWISE_WERROR "Treat warnings as errors" OFF)
set(RANKWISE_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as thread")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "rankwise runs on Linux only")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${RANKWISE_WERROR}>:-Werror>)
if(RANKWISE_SANITIZE)
  add_compile_options(-fsanitize=${RANKWISE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${RANKWISE_SANITIZE})
endif()

include(GNUInstallDirs)
include(third_party/dependencies.cmake)
include(cmake/layers.cmake)

add_subdirectory(csrc)
include(cmake/install.cmake)
