"""Fixed memory overheads that count against --memory in addition to the data."""

PROCESS_OVERHEAD_BYTES = 160 * 2**20  # the interpreter, its libraries and the blocks being processed
COLUMN_METADATA_BYTES = 1500  # the name and metadata of one column, from header parsing to model serialization
