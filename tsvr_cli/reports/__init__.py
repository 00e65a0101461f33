"""Reports of models and studies as terminal tables, JSON, CSV, Markdown, LaTeX and figures."""
