# MODEL=unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-IQ4_XS docker compose up cpu    (or: up gpu)
# For a file of your own, or other flags, use `pintpot export compose`.
x-server: &server
  command: [serve, -m, "${MODEL:-demo}", --slot-save-path, /home/pintpot/.cache/prompts]
  ports: ["127.0.0.1:8080:8080"]
  volumes: [cache:/home/pintpot/.cache]
  restart: unless-stopped
  stop_grace_period: 35s # saving the prompt cache may take 30

services:
  cpu:
    <<: *server
    image: pintpot
    build: .
  gpu:
    <<: *server
    profiles: [gpu]
    image: pintpot:gpu
    build: {context: ., args: {EXTRA: "[gpu]"}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  cache:
