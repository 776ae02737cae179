"""GPU MODE's two MI355X leaderboards: their inputs and rules, the bundler, and a local harness."""
