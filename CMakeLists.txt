cmake_minimum_required(VERSION 3.24)
project(hotrow LANGUAGES CXX)

option(HOTROW_CUDA "Build the GPU cache if nvcc is found" ON)
option(HOTROW_WERROR "Treat compiler warnings as errors" OFF)

if(NOT IS_DIRECTORY "${CMAKE_SOURCE_DIR}/src/hotrow/plugin")
  message(FATAL_ERROR "src/hotrow/plugin must be a symbolic link to ../../plugin. "
                      "Clone with core.symlinks=true, on a file system that has links.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${HOTROW_WERROR})
# Most compile time goes into the headers and their templates, so each target's host sources compile
# as one file. Names in their anonymous namespaces must therefore differ.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# GCC then takes those sources for headers, in which it warns of members with anonymous types.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
# Without contraction, pooled sums round the same on every CPU and on the GPU.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_path(NLOHMANN_JSON_INCLUDE nlohmann/json.hpp PATH_SUFFIXES nlohmann_json/include
          HINTS ${CMAKE_PREFIX_PATH} "${Python_SITELIB}" REQUIRED NO_CACHE)

file(GLOB host_sources CONFIGURE_DEPENDS plugin/core/*/*.cpp plugin/tensorrt/*.cpp
     plugin/triton/*.cpp)
add_library(hps_plugin SHARED ${host_sources})
# The native reader validates a configuration against the schema that hps_config/ generates.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS hps_config/hps.schema.json)
file(READ hps_config/hps.schema.json hps_schema)
file(CONFIGURE OUTPUT generated/hps_schema.inc CONTENT "R\"json(@hps_schema@)json\"\n" @ONLY)
target_include_directories(hps_plugin PRIVATE "${CMAKE_BINARY_DIR}/generated")
target_include_directories(hps_plugin PUBLIC plugin)
target_include_directories(hps_plugin SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE}")
target_link_libraries(hps_plugin PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# nodelete: TensorRT's loadLibrary may unload us while its registry still points at our creators.
target_link_options(hps_plugin PRIVATE "LINKER:-z,nodelete" "LINKER:--no-undefined"
                    "LINKER:--version-script=${CMAKE_SOURCE_DIR}/plugin/exports.map")

add_library(hotrow_rtx_alias MODULE plugin/tensorrt/rtx_alias/alias.cpp)
target_link_options(hotrow_rtx_alias PRIVATE "LINKER:-soname,libtensorrt_rtx.so"
                    "LINKER:--filter=libtensorrt_rtx.so.1")

file(GLOB gate_sources CONFIGURE_DEPENDS plugin/triton/gate/*.cpp)
add_library(hotrow_gate SHARED ${gate_sources} plugin/triton/publisher.cpp plugin/core/base/log.cpp)
target_include_directories(hotrow_gate PRIVATE plugin)
target_include_directories(hotrow_gate SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE}")
target_link_libraries(hotrow_gate PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(hotrow_gate PRIVATE "LINKER:--no-undefined"
                    "LINKER:--version-script=${CMAKE_SOURCE_DIR}/plugin/triton/gate/exports.map")

pybind11_add_module(_native NO_EXTRAS plugin/bindings/module.cpp plugin/bindings/host.cpp
                    plugin/bindings/dlpack.cpp plugin/bindings/metrics.cpp plugin/bindings/updates.cpp)
find_path(DLPACK_INCLUDE arrow/c/dlpack_abi.h PATH_SUFFIXES pyarrow/include
          HINTS ${CMAKE_PREFIX_PATH} "${Python_SITEARCH}" REQUIRED NO_CACHE)
target_include_directories(_native SYSTEM PRIVATE "${DLPACK_INCLUDE}")
target_link_libraries(_native PRIVATE hps_plugin)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")

# The Triton backend and the Python module each hold a copy of the executor.
file(GLOB executor_sources CONFIGURE_DEPENDS serving/backend/executor/*.cpp
     serving/backend/executor/encoder/*.cpp)
add_library(executor OBJECT ${executor_sources})
set_target_properties(executor PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(executor PUBLIC serving)
target_include_directories(executor SYSTEM PUBLIC "${NLOHMANN_JSON_INCLUDE}")
target_link_libraries(executor PUBLIC hps_plugin Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB backend_sources CONFIGURE_DEPENDS serving/backend/triton/*.cpp)
add_library(triton_hotrow MODULE ${backend_sources})
target_link_libraries(triton_hotrow PRIVATE executor)
# nodelete: ONNX Runtime keeps pointers to our custom operator after Triton unloads the backend.
target_link_options(triton_hotrow PRIVATE "LINKER:-z,nodelete"
                    "LINKER:--version-script=${CMAKE_SOURCE_DIR}/serving/backend/triton/exports.map")

pybind11_add_module(_executor NO_EXTRAS serving/backend/bindings.cpp
                    serving/backend/encoder_bindings.cpp)
target_link_libraries(_executor PRIVATE executor)
set_target_properties(triton_hotrow _executor PROPERTIES INSTALL_RPATH "$ORIGIN/../../plugin")

if(HOTROW_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(HOTROW_CUDA AND CMAKE_CUDA_COMPILER)
  if(CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
    set(architectures_chosen TRUE)
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
    message(FATAL_ERROR "Found CUDA ${CMAKE_CUDA_COMPILER_VERSION}, expected 12.4 or later. "
                        "To build without a GPU cache, set CMAKE_ARGS=-DHOTROW_CUDA=OFF.")
  endif()
  if(NOT architectures_chosen)
    # Code for one compute capability runs on the later ones of its major version, so the first of
    # each covers them all. The newest also goes in as PTX, for GPUs to come.
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-arch OUTPUT_VARIABLE listed)
    string(REGEX MATCHALL "[0-9]+" supported "${listed}")
    list(SORT supported COMPARE NATURAL)
    set(architectures "")
    set(previous_major 6)
    foreach(architecture IN LISTS supported)
      math(EXPR major "${architecture} / 10")
      if(major GREATER previous_major)
        list(APPEND architectures "${architecture}-real")
        set(previous_major ${major})
        set(newest ${architecture})
      endif()
    endforeach()
    set(CMAKE_CUDA_ARCHITECTURES ${architectures} "${newest}-virtual")
  endif()
  message(STATUS "Building the GPU cache for ${CMAKE_CUDA_ARCHITECTURES}")

  file(GLOB cuda_sources CONFIGURE_DEPENDS plugin/cuda/*/*.cpp plugin/cuda/*/*.cu)
  target_sources(hps_plugin PRIVATE ${cuda_sources})
  target_sources(_native PRIVATE plugin/bindings/gpu.cpp)
  target_compile_definitions(hps_plugin PUBLIC HOTROW_WITH_CUDA)
  string(REPLACE ";" " " built_for "${CMAKE_CUDA_ARCHITECTURES}")
  set_source_files_properties(plugin/cuda/base/device.cpp PROPERTIES
                              COMPILE_DEFINITIONS "HOTROW_CUDA_ARCHITECTURES=\"${built_for}\"")
  file(GLOB gpu_executor_sources CONFIGURE_DEPENDS serving/backend/executor/gpu/*.cpp
       serving/backend/executor/gpu/*.cu)
  target_sources(executor PRIVATE ${gpu_executor_sources})
  set_source_files_properties(${cuda_sources} ${gpu_executor_sources} PROPERTIES
                              SKIP_UNITY_BUILD_INCLUSION ON)
  find_package(CUDAToolkit REQUIRED)
  target_link_libraries(executor PUBLIC CUDA::cudart_static)
  target_include_directories(hps_plugin SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  foreach(target hps_plugin executor)
    target_compile_options(${target} PRIVATE
                           "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;-Wno-deprecated-gpu-targets>")
    # A private, static runtime cannot clash with the one that Triton or PyTorch brings.
    set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY Static
                          CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  endforeach()
else()
  message(WARNING "Building host-only, with no GPU cache: nvcc was not found or HOTROW_CUDA is off")
endif()

install(TARGETS hps_plugin hotrow_gate hotrow_rtx_alias _native LIBRARY DESTINATION hotrow/plugin)
install(TARGETS triton_hotrow _executor LIBRARY DESTINATION hotrow/serving/backend)
