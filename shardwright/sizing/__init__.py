"""`shardwright size`: the smallest cluster of each GPU type that fits, or finishes in time."""
