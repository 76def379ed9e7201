apiVersion: v1
kind: Service
metadata: {name: qwen}
---
apiVersion: apps/v1
kind: Deployment
spec:
  template:
    spec:
      containers:
        - name: server
          image: ghcr.io/ggml-org/llama.cpp:server
          args: ["-hf", "a/b:Q4_K_M", "--ctx-size 8192"]
          env:
            - {name: LLAMA_ARG_PORT, value: "8000"}
