"""Statistics, tables, figures and pages, computed from records alone. This package does not import JAX."""
