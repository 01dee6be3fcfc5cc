"""Dynamo captures a region. What it read becomes guards, which we check ourselves in any process."""
