# Makes the headers of one folder of csrc a target, named rankwise_<last part of the folder>_view.
# Its include path holds a link to that folder alone, so including a header of a layer that is not
# used fails to build.
function(rankwise_view folder)
  cmake_path(GET folder FILENAME name)
  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY ${view}/${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/csrc/${folder} ${view}/${folder} SYMBOLIC)
  add_library(rankwise_${name}_view INTERFACE)
  target_include_directories(rankwise_${name}_view INTERFACE ${view})
endfunction()

# Compiles a target's sources as one unit, so their file-local names must differ.
function(rankwise_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${RANKWISE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  # GCC would stop inlining in a unit this large, even on the path of small calls.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=200>)
endfunction()

# rankwise_layer(<folder> SOURCES <file>... USES <target>...)
#
# Makes one folder of csrc a part of the library, named rankwise_<last part of the folder>.
function(rankwise_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  cmake_path(GET folder FILENAME name)
  rankwise_view(${folder})
  list(TRANSFORM arg_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/csrc/${folder}/)
  add_library(rankwise_${name} OBJECT ${arg_SOURCES})
  target_include_directories(rankwise_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(rankwise_${name} PUBLIC rankwise_${name}_view ${arg_USES})
  rankwise_unite(rankwise_${name})
  rankwise_collect(rankwise_${name})
endfunction()

# Every layer with its objects, for the shared library and for tests that look inside.
add_library(rankwise_internals INTERFACE)

function(rankwise_collect target)
  target_link_libraries(rankwise_internals INTERFACE ${target})
  target_sources(rankwise_internals INTERFACE $<TARGET_OBJECTS:${target}>)
endfunction()
