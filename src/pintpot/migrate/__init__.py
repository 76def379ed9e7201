"""Other servers' flags and launch files, in and out. Nothing here runs a model."""
