"""What a built file has in place of the definitions that read files, check arguments or serve other GPUs."""
