"""How good a model's answers are, and what a smaller file or cache costs: `pintpot eval`."""
