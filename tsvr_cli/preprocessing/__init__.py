"""Feature encoding, target scaling, duplicate rows and outliers."""
