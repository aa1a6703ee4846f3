"""Block-sparse attention and its key summaries."""
