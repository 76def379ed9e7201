"""Forward passes, written once over `pintpot.core.ops`.

families/ has one file for each model family. The modules beside it are the parts that they share.
"""
