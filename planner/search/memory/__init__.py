"""The third level of the search: what to give up for memory, once the strategies are chosen."""
