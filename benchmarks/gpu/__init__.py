"""Times the GPU back end beside llama.cpp's CUDA build: `python -m benchmarks.gpu`."""
