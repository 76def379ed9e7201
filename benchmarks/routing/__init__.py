"""Counts what a model's router does with real text, and what that gives the expert cache."""
