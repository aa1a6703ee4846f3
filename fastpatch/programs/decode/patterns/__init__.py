"""Each file has an `apply` that rewrites a trace. With a `KIND`, it applies only where that kind of patch was asked for."""
