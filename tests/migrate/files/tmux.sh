#!/bin/sh
export LLAMA_ARG_THREADS=12
M=/m/qwen.gguf
tmux new-session -s llama-server -d "cd /opt/llama && LLAMA_ARG_PORT=9000 ./llama-server -m $M -c 65536 | tee log"
