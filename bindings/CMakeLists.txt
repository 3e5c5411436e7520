include(${PROJECT_SOURCE_DIR}/third_party/pybind11.cmake)

pybind11_add_module(_native NO_EXTRAS
  native/call.cpp native/dlpack.cpp native/errors.cpp native/gil.cpp native/groups.cpp native/host.cpp
  native/meshes.cpp native/module.cpp native/nodes.cpp native/operand.cpp native/strided_copy.cpp
  native/pending_call.cpp native/plain_call.cpp native/plain_tensor.cpp
  native/fast_path.cpp native/status.cpp
  native/faults.cpp native/stacks.cpp native/stores.cpp native/tree.cpp native/xla_handler.cpp)
target_link_libraries(_native PRIVATE rankwise::rankwise)
rankwise_unite(_native)

# ./dev test-install builds it against an installed package. Here it is only for clang-tidy.
if(RANKWISE_TESTS)
  add_library(extension OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/test/install/extension/extension.cpp)
  target_link_libraries(extension PRIVATE rankwise::rankwise Python::Module)
endif()

# The build tree holds a package that can be imported: links to the sources, beside the binaries.
set(package ${PROJECT_BINARY_DIR}/python/rankwise)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)
file(MAKE_DIRECTORY ${package})
set(python ${CMAKE_CURRENT_SOURCE_DIR}/python)
file(GLOB sources CONFIGURE_DEPENDS ${python}/rankwise/*)
list(FILTER sources EXCLUDE REGEX __pycache__)
foreach(source ${sources})
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

# torch finds the backend there as it does in an installed package.
set(metadata ${package}/../rankwise_build_tree-0.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: rankwise-build-tree\nVersion: 0\n")
file(CREATE_LINK ${python}/entry_points.txt ${metadata}/entry_points.txt SYMBOLIC)
file(CREATE_LINK ${python}/_rankwise_torch.py ${package}/../_rankwise_torch.py SYMBOLIC)

set(binaries _native)
foreach(program rankwise-bench rankwise-bench-gpu)
  if(TARGET ${program})
    list(APPEND binaries ${program})
    set_target_properties(${program} PROPERTIES INSTALL_RPATH $ORIGIN/lib INSTALL_RPATH_USE_LINK_PATH ON)
    file(CREATE_LINK ${PROJECT_BINARY_DIR}/${program} ${package}/${program} SYMBOLIC)
  endif()
endforeach()

# setup.py puts these into the package, beside the C++ installation in lib and include.
install(TARGETS ${binaries} DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
