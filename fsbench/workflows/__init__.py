"""Suites, studies, verification and plugin checks: what the commands do."""
