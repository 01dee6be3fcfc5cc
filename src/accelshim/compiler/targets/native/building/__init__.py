"""Turns a plan into bytes: runs the C compiler, caches its libraries, and assigns memory."""
