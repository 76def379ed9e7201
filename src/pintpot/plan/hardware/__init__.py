"""The machine to plan for: its cores, RAM and GPUs, real or imagined."""
