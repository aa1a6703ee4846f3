"""Each file has an `apply` that rewrites a trace. With a `KIND`, it needs that kind of patch to be on."""
