macros:
  "bin": C:\llama\llama-server.exe --port ${PORT}
  "ctx": 8192
  "base": ${bin} -c ${ctx}
models:
  "gemma":
    cmd: ${base} -m C:\m\gemma.gguf
  "qwen3.6":
    macros: {ctx: 131072}
    env: ["CUDA_VISIBLE_DEVICES=1", "LLAMA_ARG_N_CPU_MOE=8"]
    cmd: |
      ${base} \
        -m "C:\my models\q.gguf" --alias ${MODEL_ID}
    cmdStop: taskkill /f /im llama-server.exe
