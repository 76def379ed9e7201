# The toolchain for zig's Clang. ZIG is the program, and ZIG_TARGET is the target as zig names it.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target ${ZIG_TARGET})
# Unlike Clang, zig keeps debug information and the frame pointer unless told not to.
set(CMAKE_CXX_FLAGS_INIT "-g0 -fomit-frame-pointer")
# zig spends a minute compiling its C++ library for each way of linking, so no check links.
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
# Reading that library's headers takes longer than compiling most of our files.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_AR "${ZIG}" CACHE FILEPATH "")
set(CMAKE_USER_MAKE_RULES_OVERRIDE "${CMAKE_CURRENT_LIST_DIR}/zig_rules.cmake")
# These are never used, but CMake looks for them.
set(CMAKE_INSTALL_NAME_TOOL "${ZIG}" CACHE FILEPATH "")
set(CMAKE_RC_COMPILER "${ZIG}" CACHE FILEPATH "")
set(CMAKE_OSX_SYSROOT "" CACHE PATH "")
