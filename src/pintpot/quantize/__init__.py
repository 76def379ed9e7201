"""`pintpot quantize`: a recipe and a checkpoint in, a GGUF out."""
