"""Every other GPU: a Vulkan device, and GLSL kernels that the package's build compiles."""
