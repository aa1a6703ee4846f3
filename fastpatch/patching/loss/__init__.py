"""The fused loss: its rule, and the logits that it puts off."""
