"""The entry points on tensors, and their operators for torch.compile."""
