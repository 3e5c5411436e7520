# compare.py builds mpi_main.cpp, once for each MPI, so that this project needs none.
add_executable(rankwise-bench data.cpp hop.cpp options.cpp plan.cpp rankwise_main.cpp report.cpp)
target_link_libraries(rankwise-bench PRIVATE rankwise::rankwise fmt::fmt)
set_target_properties(rankwise-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(RANKWISE_TESTS)
  add_executable(rankwise-joiners joiners.cpp)
  target_link_libraries(rankwise-joiners PRIVATE rankwise_internals)
  set_target_properties(rankwise-joiners PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
