"""The prefix cache: one tree of pages and snapshots, kept on the device, in RAM and on disk."""
