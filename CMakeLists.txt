cmake_minimum_required(VERSION 3.21)
project(ucmd LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB core_sources CONFIGURE_DEPENDS csrc/*/*.cpp)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
list(REMOVE_ITEM core_sources ${binding_sources})

add_library(ucmd_core STATIC ${core_sources})
target_include_directories(ucmd_core PUBLIC csrc)
target_compile_options(ucmd_core PUBLIC -Wall -Wextra -Wno-missing-field-initializers)
target_compile_options(ucmd_core PRIVATE -fno-math-errno)  # So that a square root is no call.
target_link_libraries(ucmd_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# The CUDA kernel ships as text inside the module, and is compiled for the GPU that it meets.
file(READ csrc/client/addressing.h addressing_source)
file(READ csrc/cuda/copy_kernel.h kernel_source)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  csrc/client/addressing.h csrc/cuda/copy_kernel.h)
configure_file(csrc/cuda/kernel_source.h.in generated/kernel_source.h @ONLY)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(_native PRIVATE ucmd_core)
# One translation unit each builds several times faster, and turns two types of one name, which
# would otherwise share their templates' code in silence, into an error.
set_target_properties(ucmd_core _native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _native LIBRARY DESTINATION ucmd)
