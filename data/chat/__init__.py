"""Conversations: from users' records to packed rows in which only the replies are trained."""
