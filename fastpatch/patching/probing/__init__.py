"""Shows what a module computes, by running its stock forward on made-up data."""
