# compare/one_host.py builds bench/mpi_main.cpp, once for each MPI, so that this project needs none.
add_library(rankwise_sweep OBJECT
  bench/core_latency.cpp bench/data.cpp bench/options.cpp bench/plan.cpp bench/report.cpp)
target_link_libraries(rankwise_sweep PUBLIC fmt::fmt)

add_executable(rankwise-bench bench/rankwise_main.cpp)
target_link_libraries(rankwise-bench PRIVATE rankwise::rankwise rankwise_sweep)
set_target_properties(rankwise-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(TARGET rankwise_gpu_headers)
  # It looks inside for the function tables, through which it calls NCCL itself.
  add_executable(rankwise-bench-gpu bench/gpu_main.cpp)
  target_link_libraries(rankwise-bench-gpu PRIVATE
    rankwise_internals rankwise_sweep rankwise_gpu_headers)
  set_target_properties(rankwise-bench-gpu PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()

if(RANKWISE_TESTS)
  add_executable(rankwise-store-load compare/store_load.cpp)
  target_link_libraries(rankwise-store-load PRIVATE rankwise_internals)
  set_target_properties(rankwise-store-load PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
