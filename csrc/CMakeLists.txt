rankwise_layer(base
  SOURCES bell.cpp block.cpp deadline.cpp environment.cpp failure.cpp limits.cpp log.cpp names.cpp
          process.cpp text.cpp ticks.cpp
  USES fmt::fmt Threads::Threads)
target_compile_definitions(rankwise_base PRIVATE RANKWISE_VERSION="${PROJECT_VERSION}")

rankwise_layer(kernels SOURCES copy.cpp reduce.cpp sets.cpp USES rankwise_base)

# The loops, once per instruction set. Fused multiply-adds would make the sets' results differ.
function(rankwise_loops name)
  add_library(rankwise_loops_${name} OBJECT
    kernels/convert_loops.cpp kernels/copy_loops.cpp kernels/reduce_loops.cpp)
  target_link_libraries(rankwise_loops_${name} PRIVATE rankwise_kernels)
  target_compile_definitions(rankwise_loops_${name} PRIVATE RANKWISE_SET=${name})
  target_compile_options(rankwise_loops_${name} PRIVATE -ffp-contract=off ${ARGN})
  rankwise_collect(rankwise_loops_${name})
endfunction()
rankwise_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  rankwise_loops(avx2 -mavx2 -mf16c)
  rankwise_loops(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()

rankwise_layer(net
  SOURCES address.cpp client.cpp connection.cpp frame.cpp free_ports.cpp handshake.cpp loop.cpp server.cpp
          socket.cpp
  USES rankwise_base rankwise_uv OpenSSL::Crypto)

rankwise_layer(store
  SOURCES file_store.cpp inspect.cpp job.cpp key_service.cpp key_table.cpp lobby.cpp membership.cpp
          messages.cpp musters.cpp record_file.cpp registry.cpp request.cpp rolls.cpp server.cpp
          service.cpp store.cpp survey.cpp tcp_store.cpp trace.cpp
  USES rankwise_net)

rankwise_layer(backends/interface SOURCES shape.cpp signature.cpp USES rankwise_kernels)

rankwise_layer(backends/shm
  SOURCES lockstep.cpp mailboxes.cpp moves.cpp reducer.cpp segment.cpp shm.cpp
  USES rankwise_interface)

rankwise_view(backends/transport)

rankwise_layer(backends/network
  SOURCES agreement.cpp bulk.cpp correspondent.cpp dialer.cpp mesh.cpp network.cpp post.cpp
  USES rankwise_interface rankwise_transport_view)

rankwise_layer(backends/hierarchical
  SOURCES funnel.cpp hierarchical.cpp levels.cpp subset.cpp
  USES rankwise_interface)

if(TARGET rankwise_gpu_headers)
  rankwise_layer(gpu SOURCES cuda.cpp driver.cpp USES rankwise_base ${CMAKE_DL_LIBS})
  rankwise_layer(backends/nccl
    SOURCES backend.cpp library.cpp reductions.cpp USES rankwise_gpu rankwise_interface)
  target_link_libraries(rankwise_gpu PRIVATE rankwise_gpu_headers)
  target_link_libraries(rankwise_nccl PRIVATE rankwise_gpu_headers)
else()
  rankwise_layer(gpu SOURCES absent.cpp USES rankwise_base)
  rankwise_layer(backends/nccl SOURCES absent.cpp USES rankwise_gpu rankwise_interface)
endif()

rankwise_layer(group
  SOURCES checks.cpp comparison.cpp completion.cpp core.cpp dispatch.cpp exit_status.cpp
          gpu_calls.cpp gpu_queue.cpp group.cpp health.cpp journal.cpp letterbox.cpp lifecycle.cpp
          matcher.cpp messenger.cpp refusals.cpp reports.cpp send_queue.cpp sequencer.cpp shapes.cpp
          shrink.cpp staged.cpp stalls.cpp subgroups.cpp transfer.cpp wait_graph.cpp watchdog.cpp
          witness.cpp
  USES rankwise_gpu rankwise_interface rankwise_store)

rankwise_layer(init
  SOURCES agent_board.cpp assemble.cpp examine.cpp host_board.cpp hosting.cpp launch.cpp modules.cpp
          node_list.cpp rendezvous.cpp settings.cpp signpost.cpp store_board.cpp world.cpp
  USES rankwise_group rankwise_hierarchical rankwise_nccl rankwise_network rankwise_shm
       ${CMAKE_DL_LIBS})

rankwise_layer(mesh SOURCES mesh.cpp shape.cpp USES rankwise_base)

rankwise_layer(rpc
  SOURCES agent.cpp call.cpp exchange.cpp inbox.cpp node.cpp parcel.cpp rpc.cpp switchboard.cpp
  USES rankwise_net)

add_library(rankwise SHARED)
add_library(rankwise::rankwise ALIAS rankwise)
target_link_libraries(rankwise PRIVATE $<BUILD_INTERFACE:rankwise_internals>)
target_link_options(rankwise PRIVATE LINKER:-Bsymbolic-functions)
target_compile_features(rankwise PUBLIC cxx_std_20)
target_include_directories(rankwise PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(rankwise PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)

# rankwise_module(<name> SOURCES <file>... USES <target>...)
#
# Makes backends/<name> a module, which the library loads from its own directory on first use.
function(rankwise_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  list(TRANSFORM arg_SOURCES PREPEND backends/${name}/)
  rankwise_view(backends/${name})
  add_library(rankwise-${name} MODULE ${arg_SOURCES})
  target_link_libraries(rankwise-${name} PRIVATE
    rankwise_${name}_view rankwise_transport_view Threads::Threads ${arg_USES})
  set_target_properties(rankwise-${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(rankwise rankwise-${name})
  set(modules ${modules} rankwise-${name} PARENT_SCOPE)
endfunction()

set(modules)
if(RANKWISE_GLOO)
  include(${PROJECT_SOURCE_DIR}/third_party/gloo.cmake)
  rankwise_module(gloo SOURCES device.cpp gloo.cpp USES gloo)
endif()
include(${PROJECT_SOURCE_DIR}/third_party/ucx.cmake)
if(TARGET ucx::ucp)
  rankwise_module(ucx
    SOURCES context.cpp devices.cpp hush.cpp module.cpp pause.cpp transport.cpp wire.cpp worker.cpp
    USES ucx::ucp ucx::uct ucx::ucs)
endif()
set(RANKWISE_MODULES ${modules} PARENT_SCOPE)
