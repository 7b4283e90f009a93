# Compiles csrc/cuda, as it is, with the host compiler.
set(csrc ${PROJECT_SOURCE_DIR}/csrc)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(. ${csrc})
# Fortified longjmp refuses to change stacks, and so would a shadow stack.
add_compile_options(-O2 -fno-strict-aliasing -U_FORTIFY_SOURCE -fcf-protection=none)

function(add_kernels target folder)
  set(sources ${folder}/cuda/losses.cu ${folder}/cuda/tokens.cu)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)
  target_sources(${target} PRIVATE ${sources})
endfunction()

add_library(host_runtime OBJECT host_runtime.cpp)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir OUTPUT_VARIABLE pybind11_DIR
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(cuda_host NO_EXTRAS module.cpp)
add_kernels(cuda_host ${csrc})
target_link_libraries(cuda_host PRIVATE host_runtime)

add_executable(check_cuda check_cuda.cpp host_runtime.cpp)
add_kernels(check_cuda ${csrc})
target_link_libraries(check_cuda PRIVATE sanitizers)
add_test(NAME cuda_sanitized COMMAND check_cuda random)

# A mutant is a copy of the kernels with one fault. Its test passes only if the check catches it.
# That takes a moment, so optimising would cost more than it saves.
add_library(mutant_main OBJECT check_cuda.cpp)
target_compile_options(mutant_main PRIVATE -O0)
add_custom_target(mutants)
file(GLOB kernel_files CONFIGURE_DEPENDS RELATIVE ${csrc} ${csrc}/*.h ${csrc}/cuda/*)

function(add_mutant name file right wrong symptom)
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name})
  foreach(path IN LISTS kernel_files)
    file(READ ${csrc}/${path} text)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${csrc}/${path})
    if(path STREQUAL file)
      # Only the code is matched: comments go, and indented lines are joined.
      string(REGEX REPLACE "//[^\n]*" "" text "${text}")
      string(REGEX REPLACE "[ \n]*\n +" " " text "${text}")
      string(FIND "${text}" "${right}" position)
      if(position EQUAL -1)
        message(FATAL_ERROR "The mutant ${name} needs this in ${file}: ${right}")
      endif()
      string(REPLACE "${right}" "${wrong}" text "${text}")
    endif()
    file(WRITE ${copy}/${path}.new "${text}")
    configure_file(${copy}/${path}.new ${copy}/${path} COPYONLY)
  endforeach()
  add_executable(mutant_${name})
  add_kernels(mutant_${name} ${copy})
  target_compile_options(mutant_${name} PRIVATE -O0)
  target_include_directories(mutant_${name} BEFORE PRIVATE ${copy})
  target_link_libraries(mutant_${name} PRIVATE mutant_main host_runtime)
  add_dependencies(mutants mutant_${name})
  add_test(NAME cuda_mutant_${name} COMMAND mutant_${name} forward reverse)
  set_tests_properties(cuda_mutant_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${symptom}")
endfunction()

add_mutant(read_before_write cuda/tile.cuh "next_right); __syncthreads();" "next_right);" "FAILED")
add_mutant(write_before_read cuda/tile.cuh "side ^= 1" "side ^= 0" "FAILED")
add_mutant(early_transpose cuda/gram.cuh "__syncthreads();" "" "FAILED")
add_mutant(off_by_one cuda/quad.cuh "if (i < count) to[i]" "if (i + 1 < count) to[i]" "FAILED")
add_mutant(past_the_end cuda/rows.cuh "inverse_lengths[row] =" "inverse_lengths[row + 1] ="
           "FAILED: a kernel wrote outside")
add_mutant(divergent_barrier cuda/pivots.cuh "__syncthreads();" "if (warp() == 0) __syncthreads();"
           "FAILED: divergent barrier")
