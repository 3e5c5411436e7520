cmake_minimum_required(VERSION 3.22)
project(extension LANGUAGES CXX)

find_package(rankwise REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(extension MODULE WITH_SOABI extension.cpp)
target_link_libraries(extension PRIVATE rankwise::rankwise)
