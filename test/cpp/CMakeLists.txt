include(${PROJECT_SOURCE_DIR}/third_party/gtest.cmake)
include(GoogleTest)

add_executable(rankwise-unit-tests
  backends/combining_tree_test.cpp
  backends/host_resources_test.cpp
  backends/network_test.cpp
  backends/shm_test.cpp
  base/process_test.cpp
  base/text_test.cpp
  bootstrap/hostlist_test.cpp
  bootstrap/rendezvous_test.cpp
  coordinator/coordinator_test.cpp
  diagnostics/flight_recorder_test.cpp
  group/calls_test.cpp
  group/empty_test.cpp
  group/failure_test.cpp
  group/mismatch_test.cpp
  group/grow_test.cpp group/shrink_test.cpp
  init/default_group_test.cpp
  init/independent_group_test.cpp
  kernels/convert_test.cpp
  kernels/copy_test.cpp
  kernels/reduce_test.cpp
  mesh/mesh_test.cpp
  net/connection_test.cpp
  net/tls_test.cpp
  rpc/rpc_test.cpp
  store/store_test.cpp
  store/tcp_store_test.cpp
  transports/tcp_test.cpp
  transports/transport_test.cpp
  tsan_blind_spots.cpp)
target_include_directories(rankwise-unit-tests PRIVATE .)
target_link_libraries(rankwise-unit-tests PRIVATE rankwise_internals GTest::gtest_main)
# It holds the library's code, which looks for its modules beside itself.
set_target_properties(rankwise-unit-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(rankwise-unit-tests rankwise)

# Optimising the tests' own code takes far longer than running it. The kernels' scalar reference is
# the exception, and it must round every product as the kernels do.
target_compile_options(rankwise-unit-tests PRIVATE -O0)
set_source_files_properties(kernels/reduce_test.cpp PROPERTIES
  COMPILE_OPTIONS "-O1;-ffp-contract=off")

gtest_discover_tests(rankwise-unit-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 300 ENVIRONMENT XDG_CONFIG_HOME=${PROJECT_BINARY_DIR}/config)

# test_c.py runs it under the launcher.
enable_language(C)
add_executable(rankwise-c-calls ../c/calls.c)
set_target_properties(rankwise-c-calls PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(rankwise-c-calls PRIVATE -pedantic)
target_link_libraries(rankwise-c-calls PRIVATE rankwise::rankwise)

# A program of its own, because it has the doubles in place of CUDA and NCCL.
if(TARGET rankwise_gpu_headers)
  add_subdirectory(../double double)
  add_library(rankwise_gpu_tests OBJECT group/gpu_test.cpp tsan_blind_spots.cpp)
  target_include_directories(rankwise_gpu_tests PRIVATE .)
  target_link_libraries(rankwise_gpu_tests PUBLIC rankwise::rankwise double-cuda GTest::gtest_main)
  target_compile_options(rankwise_gpu_tests PRIVATE -O0)

  # Without a search path it gets the libraries that ./dev test-gpu names, and the real driver.
  add_executable(rankwise-hardware-tests)
  target_link_libraries(rankwise-hardware-tests PRIVATE rankwise_gpu_tests)
  set_target_properties(rankwise-hardware-tests PROPERTIES
    SKIP_BUILD_RPATH ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

  add_executable(rankwise-gpu-tests)
  target_link_libraries(rankwise-gpu-tests PRIVATE rankwise_gpu_tests double-nccl)
  target_link_options(rankwise-gpu-tests PRIVATE LINKER:--no-as-needed)
  gtest_discover_tests(rankwise-gpu-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES TIMEOUT 300 ENVIRONMENT XDG_CONFIG_HOME=${PROJECT_BINARY_DIR}/config)
endif()
