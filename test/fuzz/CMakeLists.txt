# Every build compiles it, and the fuzz preset links it with libFuzzer.
add_library(rankwise_fuzz_target OBJECT decoders.cpp)
target_link_libraries(rankwise_fuzz_target PUBLIC rankwise_store rankwise_diagnostics rankwise_tcp)

if(RANKWISE_SANITIZE MATCHES "fuzzer")
  add_executable(rankwise-fuzz)
  target_link_libraries(rankwise-fuzz PRIVATE rankwise_fuzz_target)
  target_link_options(rankwise-fuzz PRIVATE -fsanitize=fuzzer)
  set_target_properties(rankwise-fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
