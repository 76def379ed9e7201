model: Qwen/Qwen3.6-35B-A3B
max-model-len: 128K
enable-prefix-caching: true
