# opwright::opwright  the C interface: shared, unless the tree has only the static library
# opwright::static    the C interface, static
# opwright::cpp       the C++17 interface, which is static; a tree made with --glibc lacks it
#
# Each is also a component of find_package.

get_filename_component(_opwright_api "${CMAKE_CURRENT_LIST_DIR}/../../../op_api" ABSOLUTE)

function(_opwright_import name type file links)
  add_library(opwright::${name} ${type} IMPORTED)
  set_target_properties(opwright::${name} PROPERTIES
    IMPORTED_LOCATION "${_opwright_api}/lib/${file}"
    INTERFACE_INCLUDE_DIRECTORIES "${_opwright_api}/include;${_opwright_api}/include/aclnnop"
    INTERFACE_LINK_LIBRARIES "${links}")
endfunction()

if(NOT TARGET opwright::opwright)
  set(_opwright_system pthread dl m rt util)
  _opwright_import(static STATIC libopwright.a "${_opwright_system}")
  if(EXISTS "${_opwright_api}/lib/libcust_opapi.so" AND _opwright_api MATCHES ",")
    # For an imported library CMake writes -Wl,-rpath,FOLDER, which the compiler splits at each comma.
    add_library(opwright::opwright INTERFACE IMPORTED)
    set_target_properties(opwright::opwright PROPERTIES
      INTERFACE_INCLUDE_DIRECTORIES "${_opwright_api}/include;${_opwright_api}/include/aclnnop"
      INTERFACE_LINK_OPTIONS "-L${_opwright_api}/lib;--for-linker=-rpath=${_opwright_api}/lib"
      INTERFACE_LINK_LIBRARIES "-lcust_opapi;-lopwright_runtime")
  elseif(EXISTS "${_opwright_api}/lib/libcust_opapi.so")
    _opwright_import(runtime SHARED libopwright_runtime.so "")
    _opwright_import(opwright SHARED libcust_opapi.so opwright::runtime)
  else()
    _opwright_import(opwright STATIC libopwright.a "${_opwright_system}")
  endif()
  if(EXISTS "${_opwright_api}/include/opwright.hpp")
    _opwright_import(cpp STATIC libopwright.a "${_opwright_system}")
    set_target_properties(opwright::cpp PROPERTIES INTERFACE_COMPILE_FEATURES cxx_std_17)
  endif()
endif()

foreach(_opwright_component IN LISTS opwright_FIND_COMPONENTS)
  if(TARGET opwright::${_opwright_component})
    set(opwright_${_opwright_component}_FOUND TRUE)
  elseif(opwright_FIND_REQUIRED_${_opwright_component})
    set(opwright_FOUND FALSE)
    set(opwright_NOT_FOUND_MESSAGE "This opwright has no component ${_opwright_component}.")
  endif()
endforeach()
unset(_opwright_api)
unset(_opwright_system)
