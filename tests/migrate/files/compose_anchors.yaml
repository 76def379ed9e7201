x-gpu: &gpu
  image: ghcr.io/ggml-org/llama.cpp:server-cuda
  environment: &variables
    - LLAMA_ARG_CACHE_TYPE_K=q8_0
    - LLAMA_ARG_NO_MMAP=true

services:
  ollama:
    image: ollama/ollama
    command: serve
  embeddings:
    <<: *gpu
    command: -m /m/nomic-embed.gguf --embedding -c 2048
  database:
    image: postgres
    command: postgres -c max_connections=200
  coder:
    <<: *gpu
    entrypoint: ["/bin/sh", "-c"]
    command:
      - |
        SIZE=${SIZE-65536}
        exec /app/llama-server -m /m/Qwen3.6-Q4.gguf \
          -c $$SIZE -fa on --port 8001
