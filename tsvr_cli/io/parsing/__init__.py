"""Raw tables and columns, and the parsers that convert their text tokens to numbers, dates and times."""
