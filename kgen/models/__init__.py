"""Whole models on kgen's layers."""
