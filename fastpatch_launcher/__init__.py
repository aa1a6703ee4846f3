"""The entry point of the `fastpatch` command, and the parent process of `fastpatch run`.

It is a package of its own because importing fastpatch imports torch. That takes seconds, which `run` would add to the
user's job, and starts threads, which would receive the signals that `run` has to pass on.
"""
