"""Whole experiments, and pictures of their results."""
