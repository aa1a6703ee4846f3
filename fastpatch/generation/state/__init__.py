"""The static state of a recorded step: an adapter for each kind of cache layer, and the cache that they make up."""
