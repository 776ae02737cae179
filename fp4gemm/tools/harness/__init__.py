"""What bench, tune and leaderboard share: shapes, checked cases, timing and worker processes."""
