# Builds the torch-free kernels for their sanitizer checks, and the host runner for the CUDA ones.
# The library that users install is built by setup.py.
cmake_minimum_required(VERSION 3.20)
project(camels_kernels LANGUAGES CXX)

option(CAMELS_SANITIZE "Build the checks under AddressSanitizer and UBSan" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Threads REQUIRED)
enable_testing()

add_compile_options(-O1 -Wall -Wextra -Werror -Wno-psabi)

add_library(sanitizers INTERFACE)
if(CAMELS_SANITIZE)
  set(flags -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  target_compile_options(sanitizers INTERFACE ${flags})
  target_link_options(sanitizers INTERFACE ${flags})
  target_compile_definitions(sanitizers INTERFACE CAMELS_SANITIZE _GLIBCXX_ASSERTIONS)
endif()

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
add_executable(check_cpu ${cpu_sources} tests/kernels/check_cpu.cpp
                         tests/kernels/isa_avx512_tiles.cpp)
target_link_libraries(check_cpu PRIVATE sanitizers Threads::Threads)
target_include_directories(check_cpu PRIVATE csrc)
add_test(NAME cpu_sanitized COMMAND check_cpu)

add_subdirectory(tests/cuda_host)
