"""Tools for those who work on narrowgemm. CONTRIBUTING.md says when to use each."""
