"""From the files of --data to batches of tokens."""
