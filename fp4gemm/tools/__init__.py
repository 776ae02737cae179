"""What is built on the library and never runs in a served model: estimates, benchmarks, tuning, entries."""
