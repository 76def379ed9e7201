"""The flags of llama.cpp, its forks and vLLM."""
