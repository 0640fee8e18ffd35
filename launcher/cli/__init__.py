"""The command line: its verbs, its flags and what it prints."""
