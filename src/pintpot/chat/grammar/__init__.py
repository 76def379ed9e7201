"""Writes grammars in llguidance's Lark, and validates them. `guided/` applies them."""
