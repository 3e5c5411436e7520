# Stand-ins for the CUDA driver and NCCL, under their names, so that the library's GPU code runs
# without a GPU. They are never installed.
add_library(double-cuda SHARED driver.cpp machine.cpp)
add_library(double-nccl SHARED communicator.cpp fabric.cpp nccl.cpp)
target_link_libraries(double-cuda PUBLIC rankwise_gpu_headers Threads::Threads)
target_link_libraries(double-nccl PUBLIC double-cuda)
set_target_properties(double-cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(double-nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
set_target_properties(double-cuda double-nccl PROPERTIES
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/double)
