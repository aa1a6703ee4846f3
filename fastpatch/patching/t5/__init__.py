"""T5's biased attention: its rules and its run-time paths."""
