"""Conversations: their messages, chat templates, and which part of the rendered text is learnt."""
