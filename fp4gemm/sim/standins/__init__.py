"""What the simulator puts in place of the three ways in which the library reaches a GPU."""
