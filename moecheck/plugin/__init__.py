"""The pytest plugin. docs/pytest.md is the manual."""
