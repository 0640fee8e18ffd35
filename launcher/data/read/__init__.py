"""From files and the hub to records."""
