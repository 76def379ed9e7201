"""From a conversation to its prompt, through the model's Jinja chat template."""
