"""What every GPU shares: placement, memory, and the replay of recorded steps."""
