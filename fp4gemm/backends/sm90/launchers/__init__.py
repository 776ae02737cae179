"""From a config to the constants, grid, scratch and arguments of each kernel in cuda/."""
