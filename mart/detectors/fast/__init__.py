"""Quicker ways to a stock model's own outputs."""
