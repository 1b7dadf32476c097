"""Block-causal Wan, which makes a clip a few frames at a time."""
