"""The picture of the graph: its boxes, its arrows and their layout."""
