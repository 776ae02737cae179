"""The clock: an estimate of a launch's time, from its machine code. See docs/estimates.md.

`trace` finds what each workgroup executes and fetches, and `replay` times that on a few compute units.
"""
