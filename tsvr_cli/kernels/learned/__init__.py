"""The learned kernel: its basis functions, its marginal likelihood and its optimizer."""
