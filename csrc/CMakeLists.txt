rankwise_layer(base
  SOURCES block.cpp deadline.cpp dtype_names.cpp environment.cpp event_count.cpp failure.cpp
          hooks.cpp limits.cpp log.cpp names.cpp process.cpp text.cpp ticks.cpp topology.cpp
  USES fmt::fmt Threads::Threads)
target_compile_definitions(rankwise_base_objects PRIVATE RANKWISE_VERSION="${PROJECT_VERSION}")

# The loops are compiled once for each instruction set. Fused multiply-adds would make the sets'
# results differ.
add_library(rankwise_loops INTERFACE)
function(rankwise_loops name)
  add_library(rankwise_loops_${name} OBJECT
    kernels/convert_loops.cpp kernels/copy_loops.cpp kernels/reduce_loops.cpp)
  target_link_libraries(rankwise_loops_${name} PRIVATE rankwise_base)
  target_include_directories(rankwise_loops_${name} PRIVATE ${PROJECT_BINARY_DIR}/layers/kernels)
  target_compile_definitions(rankwise_loops_${name} PRIVATE RANKWISE_SET=${name})
  target_compile_options(rankwise_loops_${name} PRIVATE -ffp-contract=off ${ARGN})
  target_link_libraries(rankwise_loops INTERFACE $<TARGET_OBJECTS:rankwise_loops_${name}>)
endfunction()
rankwise_loops(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  rankwise_loops(avx2 -mavx2 -mf16c)
  rankwise_loops(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
endif()
rankwise_layer(kernels
  SOURCES copy.cpp identity_element.cpp isa_dispatch.cpp reduce.cpp
  USES rankwise_base rankwise_loops)

rankwise_layer(net
  SOURCES address.cpp client.cpp connection.cpp frame.cpp free_ports.cpp key_file.cpp loop.cpp
          secret.cpp server.cpp socket.cpp tls.cpp
  USES rankwise_base rankwise_uv OpenSSL::SSL OpenSSL::Crypto)
rankwise_layer(coordinator
  SOURCES admission.cpp beacon.cpp beacon_search.cpp client.cpp coordinator.cpp death_probes.cpp election.cpp
          group_records.cpp job_state.cpp link.cpp member_table.cpp membership.cpp protocol.cpp
          quorum.cpp roster.cpp round.cpp standby.cpp successor_search.cpp
          waiting_list.cpp
  USES rankwise_net)
rankwise_layer(store
  SOURCES file_store.cpp key_request.cpp key_service.cpp key_table.cpp record_file.cpp server.cpp
          store.cpp tcp_store.cpp
  USES rankwise_coordinator)

rankwise_headers(transports/interface transport_interface)
rankwise_layer(transports/tcp
  SOURCES connection.cpp listener.cpp receiver.cpp sender.cpp stream.cpp transport.cpp
  USES rankwise_net rankwise_transport_interface)
rankwise_layer(backends/interface
  SOURCES p2p_channel.cpp shape.cpp signature.cpp
  USES rankwise_kernels)
rankwise_layer(backends/shm
  SOURCES buffered_collectives.cpp combining_tree.cpp direct_collectives.cpp
          fd_passing.cpp host_resources.cpp p2p_rings.cpp segment.cpp
          shared_arrays.cpp shared_file.cpp shm.cpp step_barrier.cpp
  USES rankwise_interface)
rankwise_layer(backends/network
  SOURCES connector.cpp large_collectives.cpp network.cpp network_p2p.cpp peer_channel.cpp
          peer_table.cpp recursive_doubling.cpp
  USES rankwise_interface rankwise_transport_interface)
rankwise_layer(backends/hierarchical
  SOURCES hierarchical.cpp leader_collectives.cpp stages.cpp striped_collectives.cpp stripes.cpp
          subgroup_adapter.cpp
  USES rankwise_network)
if(TARGET rankwise_gpu_headers)
  rankwise_layer(gpu SOURCES cuda.cpp driver.cpp USES rankwise_base ${CMAKE_DL_LIBS})
  rankwise_layer(backends/nccl
    SOURCES backend.cpp communicator.cpp handle.cpp library.cpp reductions.cpp
    USES rankwise_gpu rankwise_interface)
  target_link_libraries(rankwise_gpu_objects PRIVATE rankwise_gpu_headers)
  target_link_libraries(rankwise_nccl_objects PRIVATE rankwise_gpu_headers)
else()
  rankwise_layer(gpu SOURCES absent.cpp USES rankwise_base)
  rankwise_layer(backends/nccl SOURCES absent.cpp USES rankwise_gpu rankwise_interface)
endif()

rankwise_layer(diagnostics
  SOURCES discovery.cpp flight_recorder.cpp status_client.cpp status_codec.cpp trace.cpp
          wait_graph.cpp
  USES rankwise_coordinator rankwise_interface)
rankwise_layer(bootstrap
  SOURCES hostlist.cpp join_request.cpp launcher_env.cpp lingering.cpp newcomer.cpp rendezvous.cpp
          settings.cpp store_host.cpp torchrun_store.cpp unix_socket_store.cpp
  USES rankwise_diagnostics rankwise_store)
rankwise_layer(group
  SOURCES await_members.cpp blocking_messages.cpp
          calls.cpp checks.cpp completion.cpp composite_collectives.cpp empty.cpp error_messages.cpp
          error_state.cpp gpu/deferred_check.cpp gpu/device_thread.cpp gpu/exit_status.cpp
          gpu/gpu_communicator.cpp gpu/gpu_connector.cpp gpu/gpu_origin.cpp
          gpu/gpu_queue.cpp gpu/host_staging.cpp
          gpu/watchdog.cpp grow.cpp group.cpp group_client.cpp group_context.cpp
          group_impl.cpp mismatch_reporter.cpp oob_router.cpp p2p/matcher.cpp
          p2p/progress_engine.cpp p2p/send_queue.cpp reconfigure.cpp scan.cpp sequencer.cpp shapes.cpp
          shrink.cpp split.cpp stall_detector.cpp tree_collectives.cpp work.cpp
  USES rankwise_diagnostics rankwise_gpu)
rankwise_layer(init
  SOURCES default_group.cpp factory.cpp modules.cpp
  USES rankwise_bootstrap rankwise_group rankwise_hierarchical rankwise_nccl rankwise_network
       rankwise_shm rankwise_tcp ${CMAKE_DL_LIBS})
rankwise_layer(diagnostics/doctor SOURCES doctor.cpp USES rankwise_init)
rankwise_layer(c_api SOURCES calls.cpp errors.cpp groups.cpp results.cpp USES rankwise_init)
rankwise_layer(mesh SOURCES mesh.cpp shape.cpp USES rankwise_init)
rankwise_layer(rpc
  SOURCES agent.cpp call.cpp call_table.cpp connection_manager.cpp node.cpp outgoing_message.cpp
          request_queue.cpp rpc.cpp
  USES rankwise_init)

add_library(rankwise SHARED
            $<TARGET_OBJECTS:rankwise_c_api_objects> $<TARGET_OBJECTS:rankwise_doctor_objects>
            $<TARGET_OBJECTS:rankwise_mesh_objects> $<TARGET_OBJECTS:rankwise_rpc_objects>)
add_library(rankwise::rankwise ALIAS rankwise)
target_link_libraries(rankwise PRIVATE $<BUILD_INTERFACE:rankwise_init>)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(rankwise PRIVATE LINKER:-Bsymbolic-functions "LINKER:--version-script=${exports}")
# The linker of conda's compilers does not follow the library's search path to what it needs.
target_link_options(rankwise INTERFACE LINKER:--allow-shlib-undefined)
target_compile_features(rankwise PUBLIC cxx_std_20)
target_include_directories(rankwise PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Before version 1, each minor version may change the binary interface.
set_target_properties(rankwise PROPERTIES
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINK_DEPENDS ${exports}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)

# rankwise_module(<name> SOURCES <file>... USES <target>...)
#
# Makes transports/<name> a module, which the library loads from its own directory on first use.
function(rankwise_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  list(TRANSFORM arg_SOURCES PREPEND transports/${name}/)
  rankwise_headers(transports/${name} ${name})
  add_library(rankwise-${name} MODULE ${arg_SOURCES})
  target_link_libraries(rankwise-${name} PRIVATE
    rankwise_${name} rankwise_transport_interface Threads::Threads ${arg_USES})
  set_target_properties(rankwise-${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(rankwise rankwise-${name})
  set(modules ${modules} rankwise-${name} PARENT_SCOPE)
endfunction()

set(modules)
include(${PROJECT_SOURCE_DIR}/third_party/gloo.cmake)
if(TARGET gloo)
  rankwise_module(gloo SOURCES gloo.cpp USES gloo)
endif()
include(${PROJECT_SOURCE_DIR}/third_party/ucx.cmake)
if(TARGET ucx::ucp)
  rankwise_module(ucx
    SOURCES async_thread_pause.cpp connection.cpp context.cpp devices.cpp log_capture.cpp module.cpp
            transport.cpp worker.cpp
    USES ucx::ucp ucx::uct ucx::ucs)
endif()
set(RANKWISE_MODULES ${modules} PARENT_SCOPE)
