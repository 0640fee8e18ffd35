"""From files to the rows of a step."""
