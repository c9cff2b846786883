// A router's choices are int32, or int64 if they are `wide`. This gives -1 for one that names no expert.
DEVICE int chosen_expert(const int* choices, bool wide, int index, int experts) {
  const i64 choice = wide ? reinterpret_cast<const i64*>(choices)[index] : choices[index];
  return u64(choice) < u64(experts) ? int(choice) : -1;
}
