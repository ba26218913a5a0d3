"""Measures a cluster, and fits the cost model's figures to what it finds."""
