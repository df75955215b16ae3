cmake_minimum_required(VERSION 3.18)
project(jax_mpk LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

function(python_package_folder package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(list(u.find_spec('${package}').submodule_search_locations)[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE status ERROR_QUIET)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "Building jax_mpk needs the Python package ${package} in ${Python_EXECUTABLE}")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

python_package_folder(jaxlib jaxlib_folder)
python_package_folder(nanobind nanobind_folder)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_folder}/cmake")

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/*")
set(embedded "${PROJECT_BINARY_DIR}/embedded_headers.inc")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/ffi/embed.py" "${PROJECT_SOURCE_DIR}/csrc"
          "${embedded}" ${kernel_sources}
  DEPENDS ffi/embed.py ${kernel_sources}
  VERBATIM)

file(GLOB library_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/ffi/*.cc")
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${library_sources} "${embedded}")
target_include_directories(_native PRIVATE "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}")
target_include_directories(_native SYSTEM PRIVATE "${jaxlib_folder}/include")
target_compile_options(_native PRIVATE -Wall -Wextra -O2)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION jax_mpk)
