"""Model serialization: the file container, the schema, and the migrations from older format versions."""
