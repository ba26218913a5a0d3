"""The `calibrate` command: a cluster file, from timings taken here or printed by nccl-tests."""
