"""The Triton kernels, and where they run: an NVIDIA GPU, or Triton's interpreter."""
