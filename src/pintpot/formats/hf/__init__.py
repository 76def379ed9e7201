"""Reading Hugging Face folders: safetensors, config.json and the tokenizer's files."""
