"""Unpacked codes: quantizing, validating, slicing and the reference arithmetic."""
