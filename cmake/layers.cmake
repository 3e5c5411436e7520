# Compiles a target's sources as one unit, so their file-local names must differ.
function(rankwise_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${RANKWISE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  # GCC would stop inlining in a unit this large, even on the path of small calls.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=200>)
endfunction()

# All layers, for the shared library and for the tests that look inside it.
add_library(rankwise_internals INTERFACE)

# Makes the target rankwise_<name>, which gives its users the headers of one folder of csrc. Its
# include path holds a link to that folder alone, so including a header of another layer fails.
function(rankwise_headers folder name)
  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY ${view}/${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/csrc/${folder} ${view}/${folder} SYMBOLIC)
  add_library(rankwise_${name} INTERFACE)
  target_include_directories(rankwise_${name} INTERFACE ${view} ${PROJECT_SOURCE_DIR}/include)
endfunction()

# rankwise_layer(<folder> SOURCES <file>... USES <target>...)
#
# Makes one folder of csrc a part of the library, named rankwise_<last part of the folder>.
function(rankwise_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  cmake_path(GET folder FILENAME name)
  set(layer rankwise_${name})
  rankwise_headers(${folder} ${name})
  list(TRANSFORM arg_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/csrc/${folder}/)
  add_library(${layer}_objects OBJECT ${arg_SOURCES})
  rankwise_unite(${layer}_objects)
  target_include_directories(${layer}_objects PRIVATE $<TARGET_PROPERTY:${layer},INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(${layer}_objects PRIVATE ${arg_USES})
  target_link_libraries(${layer} INTERFACE $<TARGET_OBJECTS:${layer}_objects> ${arg_USES})
  target_link_libraries(rankwise_internals INTERFACE ${layer})

  # Every layer sees the public headers, so only linking it with just the layers that it uses shows
  # that it calls no other. Clang's sanitizers leave symbols of their own undefined.
  if(RANKWISE_TESTS AND NOT RANKWISE_SANITIZE)
    add_library(${layer}_link_check MODULE $<TARGET_OBJECTS:${layer}_objects>)
    target_link_libraries(${layer}_link_check PRIVATE ${arg_USES})
    target_link_options(${layer}_link_check PRIVATE LINKER:--no-undefined)
  endif()
endfunction()
