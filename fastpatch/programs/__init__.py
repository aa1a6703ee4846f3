"""The launches of a layer as a value, which can be printed, and run again on the tensors of an equal layer."""
