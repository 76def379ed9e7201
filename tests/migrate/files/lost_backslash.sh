llama-server -m /m/qwen.gguf \ 
  -c 131072 \
  --temp 0.6
  --top-k 20 \
  # --top-p 0.5 \
  --min-p 0.01
curl localhost:8080/health \
  --max-time 5
