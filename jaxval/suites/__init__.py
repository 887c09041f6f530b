"""Which cases a kernel gets: the programs of each suite, with their fills."""
