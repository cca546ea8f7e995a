"""From result files to tables. Nothing here imports torch, so that a table comes at once."""
