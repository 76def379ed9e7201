"""Turns the model's operations into dispatches of the shaders."""
