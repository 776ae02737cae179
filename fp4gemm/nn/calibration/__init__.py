"""Rounds weights with GPTQ, from the inputs that each layer sees on sample data."""
