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

# The model in coherence.cpp receives the calls that -fsanitize=thread puts before each access.
set(counted buffered_collectives.cpp combining_tree.cpp step_barrier.cpp)
list(TRANSFORM counted PREPEND ${PROJECT_SOURCE_DIR}/csrc/backends/shm/)
add_executable(rankwise-line-count EXCLUDE_FROM_ALL
  topology/coherence.cpp topology/line_count.cpp ${counted})
set_source_files_properties(${counted} PROPERTIES COMPILE_OPTIONS "-fsanitize=thread;-fno-builtin")
target_include_directories(rankwise-line-count PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(rankwise-line-count PRIVATE rankwise_base)
target_link_options(rankwise-line-count PRIVATE LINKER:--wrap=memcpy,--wrap=memcmp)
set_target_properties(rankwise-line-count PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(RANKWISE_TESTS)
  add_executable(rankwise-store-load compare/store_load.cpp)
  target_link_libraries(rankwise-store-load PRIVATE rankwise_internals)
  set_target_properties(rankwise-store-load PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
