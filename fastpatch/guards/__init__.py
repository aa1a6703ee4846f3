"""Decides which Python may be skipped, and notices when skipping it would no longer give the same result.

A patch and a graph both stand in for code that then does not run. That is right only while all that the code reads is
unchanged, and if it does nothing but compute tensors. `trace` records the code that ran, `walk` finds what it can read,
and `vouch` refuses it if any of that cannot be watched. `patches` and `model` turn the rest into quick checks.
"""
