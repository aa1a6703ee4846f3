"""All that comes from the internals of other libraries, a file for each."""
