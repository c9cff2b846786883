"""Other libraries' functions, under their own names and in their own layouts, on kgen's kernels.

None of them keeps a copy of a weight, so a weight changed in place is seen by the next call.
"""
