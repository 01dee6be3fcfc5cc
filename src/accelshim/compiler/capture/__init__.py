"""Dynamo captures a region; what it read becomes facts that we check ourselves, in this process and in later ones."""
