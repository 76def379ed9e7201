"""The contracts between the layers, and the few helpers that all of them share."""
