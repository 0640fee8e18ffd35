"""The typed schema and its checks. Nothing here imports torch, so a mistake is reported at once."""
