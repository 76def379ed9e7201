services:
	llm:
		image: my-own-build
		command: >
			--model /m/qwen.gguf
			# --ctx-size 8192
			--ctx-size 32768   # enough for now
			--top-p .9
