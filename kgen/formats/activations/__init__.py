"""Activation formats: what a weight's tokens become before they meet it. A module each."""
