"""Finding, loading and scaffolding methods and tasks."""
