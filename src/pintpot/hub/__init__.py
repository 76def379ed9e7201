"""From a model's name to local files, downloading from the Hugging Face hub if need be."""
