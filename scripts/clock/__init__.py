"""Fits the simulator's timing model to published MI355X timings. See docs/estimates.md."""
