"""Loads those bytes and runs them."""
