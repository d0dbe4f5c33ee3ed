"""Combines gradients."""
