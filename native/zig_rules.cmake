# These replace CMake's rules, which name tools and linker flags that zig lacks.
set(CMAKE_CXX_CREATE_STATIC_LIBRARY
  "<CMAKE_COMMAND> -E rm -f <TARGET>" "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_CREATE_SHARED_MODULE
  "<CMAKE_CXX_COMPILER> -shared -s -O2 <LINK_FLAGS> -o <TARGET> <OBJECTS> <LINK_LIBRARIES>")
