"""Which kernel runs a problem at a given M. None of it needs torch or a GPU."""
