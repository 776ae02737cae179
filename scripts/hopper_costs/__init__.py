"""Fits the cost model of the sm_90 tilings to H100 timings. See docs/hopper.md."""
