"""Conversations: the layouts they are stored in, their chat templates, and their tokens."""
