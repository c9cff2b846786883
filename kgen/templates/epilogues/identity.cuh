// Epilogue: the scaled and biased accumulator, as it is.
struct Epilogue {
  static DEVICE float apply(float biased) { return biased; }
};
