// Epilogue: the scaled and biased accumulator, as it is.
DEVICE float epilogue(const float (&parts)[1]) { return parts[0]; }
