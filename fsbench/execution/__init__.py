"""Which runs to make, with which settings, and in which process."""
