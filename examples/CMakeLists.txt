# Part of rankwise's build, and also a project of its own that uses an installed rankwise:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<where rankwise was installed>
cmake_minimum_required(VERSION 3.22)
project(rankwise_examples LANGUAGES C CXX)

if(NOT TARGET rankwise::rankwise)
  find_package(rankwise REQUIRED)
endif()

add_executable(rankwise-trainer trainer.cpp)
target_link_libraries(rankwise-trainer PRIVATE rankwise::rankwise)

add_executable(rankwise-lightgbm lightgbm.c)
set_target_properties(rankwise-lightgbm PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(rankwise-lightgbm PRIVATE rankwise::rankwise ${CMAKE_DL_LIBS})
