"""pintpot against its rivals, in turns on one machine: `make bench`."""
