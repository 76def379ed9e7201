LEN=98304
sudo podman run -dit --device nvidia.com/gpu=all --ipc=host -p8000:8000 \
  --env "HF_TOKEN=$HF_TOKEN" -v ~/.cache/huggingface:/root/.cache/huggingface
  docker.io/vllm/vllm-openai:latest Qwen/Qwen3.6-35B-A3B-FP8 \
  --max_model_len $LEN -tp 2 --served-model-name qwen other --kv-cache-dtype fp8_e4m3 \
  --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'
