"""The sections of `make bench`, and the engines that they time."""
