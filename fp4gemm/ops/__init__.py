"""`linear` and `moe`: check the arguments, pick a route, launch."""
