#!/usr/bin/env bash
# Start the model, with the vision tower if there is one.
set -eu
: "${PORT:=8082}"
readonly ROOT="$HOME/models"
CTX=$((192 * 1024))

usage() {
  cat <<EOF
usage: $0 [--port N]    runs llama-server -c 1 -m nothing.gguf
EOF
}
while [ $# -gt 0 ]; do
  case "$1" in
    --port) PORT="$2"; shift ;;
    *) usage; exit 1 ;;
  esac
  shift
done

ARGS=(
  -m "$ROOT/Qwen3.6 35B/UD-IQ4_XS.gguf"   # the small one
  # -c 4096
  -c "$CTX" --port "$PORT"
  --samplers 'top_k;top_p'
)
ARGS+=(--temp 0.6 -t $(nproc))
KV="-ctk q8_0 -ctv q8_0"

pkill -f llama-server || true
echo "Starting llama-server -m other.gguf"
nohup numactl --interleave=all taskset -c 0-7 ./llama-server "${ARGS[@]}" $KV >server.log 2>&1 &
